"""The files of an export. Whatever a user or a model wrote enters the templates only through `repr`."""

import ast
import math
from dataclasses import dataclass
from pathlib import Path

import jinja2

from maxagent.evidence import BASIS_WORDS, describe_evidence
from maxagent.export.parity_case import parity_case
from maxagent.export.provenance import provenance
from maxagent.judge import GPU_INTERPRETER_FILE, TIMING_FILES, all_targets, emitted_sources, find_target
from maxagent.kernels.workload import Workload
from maxagent.runs import Candidate, KernelRun, SearchRun, Store, StoredResult
from maxagent.runs.ranking import Tier, beats_baseline
from maxagent.runs.results import describe_result_time
from maxagent.source_files import parse_source
from maxagent.tested_versions import REQUIREMENTS_FILE, requirements_text

_RENDERED = "kernel.py", "test_kernel.py", "benchmark.py", "README.md"
_COPIED = *TIMING_FILES, GPU_INTERPRETER_FILE
FILES = *_RENDERED, *_COPIED, "evolved.py", "reference.py", "provenance.json", REQUIREMENTS_FILE


@dataclass(frozen=True)
class Contents:
    """The text of each of `FILES` that its target needs, and the caveats that the kernel's user should know."""

    files: dict[str, str]
    notes: list[str]


def contents_of(store: Store, candidate: Candidate) -> Contents:
    run = store.kernel_run(candidate.run)
    workload = Workload(**run.settings["workload"])
    target = all_targets().get(run.target) or find_target(run.target)  # Its compiler need not be installed.
    is_flydsl = target.language == "FlyDSL"
    has_launcher = is_flydsl and _has_plain_launcher(candidate.source)
    notes = _caveats(run, candidate)
    if is_flydsl and not has_launcher:
        notes.append("It has no `launch` of tensors and a stream, so it cannot run under jax.jit.")

    result = candidate.result
    files = _render(
        candidate=candidate,
        case=parity_case(workload, target, candidate),
        chip=target.platform.chip,
        dtype=workload.dtype or target.default_dtype,
        evidence=describe_evidence(result["evidence"], result["basis"]),
        has_launcher=has_launcher,
        is_flydsl=is_flydsl,
        notes=notes,
        own_gradient=workload.grad,
        record=_describe_record(result),
        recorded_ms=result["time_ms"],
        recorded_speedup=result["speedup"],
        target=target,
    )
    shape_override = f"\n\nCONFIG.update({workload.shape!r})\n" if workload.shape else ""
    flydsl_packages = ["flydsl", "torch"] if is_flydsl else []
    files |= {
        "evolved.py": candidate.source,
        "reference.py": workload.source + shape_override,
        "provenance.json": provenance(store, run, workload, candidate),
        **emitted_sources(*(_COPIED if target.backend == "gpu" else TIMING_FILES)),
        REQUIREMENTS_FILE: requirements_text(["jax", "jaxlib", "numpy", *flydsl_packages]),
    }
    return Contents(files, notes)


def _render(**values: object) -> dict[str, str]:
    """The text of each file that has a template."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["repr"] = _literal
    return {file: templates.get_template(f"{file}.jinja").render(**values) for file in _RENDERED}


def _literal(value: object) -> str:
    """A value as Python source. `repr` alone would write an infinity or a NaN as an undefined name."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _describe_record(result: StoredResult) -> str:
    """The kernel's current figures, with their evidence."""
    if not result["time_ms"]:
        return f"{BASIS_WORDS[result['basis']]}, and never timed"
    speedup = f", {result['speedup']:.2f}× XLA's speed" if result["speedup"] else ""
    return describe_result_time(result) + speedup


def _caveats(run: KernelRun, candidate: Candidate) -> list[str]:
    result = candidate.result
    caveats = []
    if candidate.rank_key.tier != Tier.MEASURED:
        timing = "Its time is an estimate" if result["time_ms"] else "It was never timed"
        caveats.append(f"{timing}. Run benchmark.py on the device.")
    if result["basis"] == "lowered":
        caveats.append("It was only lowered. The chip's own compiler has not seen it, and may refuse it.")
    if beats_baseline(result) is False:
        caveats.append("It does not beat XLA.")
    was_checked_twice = result.get("confirmed") or candidate.run_result is not None
    if isinstance(run, SearchRun) and not was_checked_twice:
        caveats.append("It did not have the second check that a search gives its best kernel.")
    return caveats


def _has_plain_launcher(source: str) -> bool:
    """Whether a FlyDSL kernel's `launch` takes only tensors and then a stream, which jax-aiter's bridge passes."""
    for node in parse_source(source).body:
        if isinstance(node, ast.FunctionDef) and node.name == "launch":
            types = [_type_name(parameter) for parameter in node.args.args]
            return types[-1:] == ["Stream"] and set(types[:-1]) == {"Tensor"}
    return False


def _type_name(parameter: ast.arg) -> str:
    """The last name of a parameter's annotation, such as "Tensor" for `fx.Tensor`."""
    return ast.unparse(parameter.annotation).split(".")[-1] if parameter.annotation else ""
