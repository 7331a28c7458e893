"""The files of an export. Whatever a user or a model wrote enters the templates only through `repr`."""

import ast
import dataclasses
from pathlib import Path
from typing import Any

import jinja2

from maxagent.errors import InputError
from maxagent.evidence import BASIS_WORDS, describe_evidence
from maxagent.export.provenance import provenance
from maxagent.judge import TIMING_FILES, Target, all_targets, find_target, open_judge, timing_sources
from maxagent.kernels.workload import Workload
from maxagent.runs import Candidate, KernelRun, Store, StoredResult
from maxagent.runs.ranking import Tier, beats_baseline
from maxagent.runs.results import describe_result_time
from maxagent.source_files import parse_source
from maxagent.tested_versions import REQUIREMENTS_FILE, requirements_text

_RENDERED = "kernel.py", "test_kernel.py", "benchmark.py", "README.md"
FILES = *_RENDERED, *TIMING_FILES, "evolved.py", "reference.py", "provenance.json", REQUIREMENTS_FILE
_SLACK = 2  # The judge compares with a more precise result. An export has only the reference, which errs too.


def contents(store: Store, run: KernelRun, candidate: Candidate) -> tuple[dict[str, str], list[str]]:
    """Each file's text, and what its user should know."""
    workload, name = Workload(**run.settings["workload"]), str(run.target)
    target = all_targets().get(name) or find_target(name)  # Its compiler need not be installed.
    is_flydsl = target.language == "FlyDSL"
    has_launcher = is_flydsl and _has_plain_launcher(candidate.source)
    notes = _caveats(run, candidate)
    notes += ["It has no `launch` of tensors and a stream, so it cannot run under jax.jit."] * (
        is_flydsl and not has_launcher
    )
    facts = {
        **_facts_of_the_task(workload, target, candidate),
        "candidate": candidate,
        "target": target,
        "chip": target.platform.chip,
        "own_gradient": workload.grad,
        "is_flydsl": is_flydsl,
        "has_launcher": has_launcher,
        "notes": notes,
        **_record(candidate.result),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["repr"] = _literal
    reference = workload.source + f"\n\nCONFIG.update({workload.shape!r})\n" * bool(workload.shape)
    files = {file: templates.get_template(f"{file}.jinja").render(**facts) for file in _RENDERED}
    files |= {
        "evolved.py": candidate.source,
        "reference.py": reference,
        "provenance.json": provenance(store, run, workload, candidate),
        **timing_sources(),
        REQUIREMENTS_FILE: requirements_text(["jax", "jaxlib", "numpy", *(["flydsl", "torch"] if is_flydsl else [])]),
    }
    return files, notes


def _record(result: StoredResult) -> dict[str, Any]:
    """The kernel's current figures, and their evidence."""
    evidence = describe_evidence(result["evidence"], result["basis"])
    figures = {"recorded_ms": result["time_ms"], "recorded_speedup": result["speedup"], "evidence": evidence}
    if not result["time_ms"]:
        return figures | {"record": f"{BASIS_WORDS[result['basis']]}, and never timed"}
    speedup = f", {result['speedup']:.2f}× XLA's speed" if result["speedup"] else ""
    return figures | {"record": describe_result_time(result) + speedup}


def _caveats(run: KernelRun, candidate: Candidate) -> list[str]:
    result = candidate.result
    timing = "Its time is an estimate" if result["time_ms"] else "It was never timed"
    is_checked_twice = run.kind != "evolve" or result.get("confirmed") or candidate.run_result
    caveats = {
        f"{timing}. Run benchmark.py on the device.": candidate.rank_key.tier != Tier.MEASURED,
        "It was only lowered. The chip's own compiler has not seen it, and may refuse it.": result["basis"]
        == "lowered",
        "It does not beat XLA.": beats_baseline(result) is False,
        "It did not have the second check that a search gives its best kernel.": not is_checked_twice,
    }
    return [caveat for caveat, holds in caveats.items() if holds]


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f'float("{value}")' if isinstance(value, float) and value - value != 0 else repr(value)


def _facts_of_the_task(workload: Workload, target: Target, candidate: Candidate) -> dict[str, Any]:
    """The full signature, and the smallest shape that the judge checked, with the error that it allowed there."""
    with open_judge(dataclasses.replace(workload, grad=False), target) as judge:
        task = judge.task
        sizes: dict[str, int] = next(iter(candidate.result.get("checked_sizes") or []), {})
        try:
            small = task.at(sizes)
        except (KeyError, ValueError):
            small, sizes = task.full, {}
        expectation = judge.oracle.at(sizes, only_one_variant=True).expectation
    if not expectation.variants:
        raise InputError(f"No test can be written for {workload.name}: {expectation.flaw}.")
    arguments: list[Any] = [(spec.dtype, spec.shape) for spec in task.full.inputs]
    for place, value in sorted(task.full.static_inputs.items()):
        arguments.insert(place, value)
    outputs = next(iter(expectation.variants.values()))
    return {
        "arguments": arguments,
        "dtype": workload.dtype or target.default_dtype,
        "test_sizes": {
            name: (task.dimensions[name].full, size) for name, size in sizes.items() if not name.startswith("axes")
        },
        "test_shapes": [spec.shape for spec in small.inputs],
        "tolerances": [
            tuple(float(f"{_SLACK * bound:.2g}") for bound in (one.tolerance.typical, one.tolerance.worst))
            for one in outputs
        ],
    }


def _has_plain_launcher(source: str) -> bool:
    """jax-aiter's bridge passes the inputs, then the outputs, then a stream."""
    for node in parse_source(source).body:
        if isinstance(node, ast.FunctionDef) and node.name == "launch":
            kinds = [ast.unparse(one.annotation).split(".")[-1] if one.annotation else "" for one in node.args.args]
            return kinds[-1:] == ["Stream"] and set(kinds[:-1]) == {"Tensor"}
    return False
