"""The files of an export. Whatever a user or a model wrote enters the templates only through `repr`."""

import ast
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

import jinja2

from maxagent.evidence import BASIS_WORDS, describe_evidence
from maxagent.evolve.emitted import REGIONS_FILE
from maxagent.evolve.shapes.records import describe_piece, describe_speed, read_region, read_signature
from maxagent.export.imported import unpack
from maxagent.export.provenance import provenance
from maxagent.export.selection import ExportedKernel, Selection
from maxagent.judge import GPU_INTERPRETER_FILE, TIMING_FILES, emitted_sources
from maxagent.kernels.shapes import describe_shape
from maxagent.local_paths import PathHider
from maxagent.runs import SearchRun, Store, StoredResult
from maxagent.runs.dispatch import StoredCheck, StoredTime
from maxagent.runs.ranking import Tier, beats_baseline
from maxagent.runs.results import describe_result_time
from maxagent.source_files import parse_source
from maxagent.tested_versions import REQUIREMENTS_FILE, requirements_text
from maxagent.tuning import Change, change_for

_RENDERED = "kernel.py", "test_kernel.py", "benchmark.py", "README.md"
_COPIED = *TIMING_FILES, GPU_INTERPRETER_FILE
FILES = *_RENDERED, *_COPIED, "evolved.py", "reference.py", "provenance.json", REGIONS_FILE.name, REQUIREMENTS_FILE
PATCH_FILE, CALL_FILE = "tuned.patch", "tuned_call.py"


@dataclass(frozen=True)
class Contents:
    """The text of each of `FILES` that its target needs, and the caveats that the kernel's user should know."""

    files: dict[str, str]
    notes: list[str]


def contents_of(store: Store, selection: Selection) -> Contents:
    workload, target, kernels = selection.workload, selection.target, selection.kernels
    is_flydsl = target.language == "FlyDSL"
    has_launcher = is_flydsl and all(_has_plain_launcher(kernel.candidate.source) for kernel in kernels)
    hide_paths = PathHider([store.folder, workload.name])
    notes = [*map(hide_paths, selection.notes), *_caveats(selection)]
    if is_flydsl and not has_launcher:
        notes.append("It has no `launch` of tensors and a stream, so it cannot run under jax.jit.")

    shape_override = f"\n\nCONFIG.update({workload.shape!r})\n" if workload.shape else ""
    sources = {kernel.module: kernel.candidate.source for kernel in kernels}
    unpacked = unpack(sources | {"reference": workload.source + shape_override})
    installed = [f"{name}=={version}" for name, version in sorted(unpacked.installed.items())]
    if installed:
        notes.append(f"It imports {', '.join(installed)}, which must be installed.")
    change = change_for(selection.run, kernels[0].candidate)
    notes += change.notes if change else []

    modules = {kernel.candidate.id: kernel.module for kernel in kernels}
    files = _render(
        benchmarks=_benchmarks(selection),
        candidate=kernels[0].candidate,
        cases=[_test_case(kernel, check) for kernel in kernels for check in _smallest_first(kernel.checks)],
        change=change,
        chip=target.platform.chip,
        describe_piece=describe_piece,
        describe_shape=describe_shape,
        describe_speed=describe_speed,
        dtype=workload.dtype or target.default_dtype,
        has_launcher=has_launcher,
        homes=unpacked.homes,
        is_flydsl=is_flydsl,
        modules=modules,
        notes=notes,
        own_gradient=workload.grad,
        record=_describe_record(kernels[0].candidate.result),
        regions=list(map(read_region, selection.regions)),
        selection=selection,
        target=target,
    )
    flydsl_packages = ["flydsl", "torch"] if is_flydsl else []
    files |= {
        **unpacked.files,
        **(_files_of(change) if change else {}),
        "provenance.json": provenance(store, selection, unpacked.files),
        REGIONS_FILE.name: REGIONS_FILE.read_text(encoding="utf-8"),
        **emitted_sources(*(_COPIED if target.backend == "gpu" else TIMING_FILES)),
        REQUIREMENTS_FILE: requirements_text(["jax", "jaxlib", "numpy", *flydsl_packages, *installed]),
    }
    return Contents(files, notes)


def _files_of(change: Change) -> dict[str, str]:
    """The patch of a kernel that was tuned in place, headed by its caveats, and its call."""
    heading = "".join(f"{textwrap.fill(note, 100)}\n\n" for note in change.notes)
    files = {PATCH_FILE: change.patch and heading + change.patch, CALL_FILE: change.call}
    return {file: text for file, text in files.items() if text}


def _smallest_first(checks: list[StoredCheck]) -> list[StoredCheck]:
    return sorted(checks, key=lambda check: math.prod(check["shape"].values()))


def _test_case(kernel: ExportedKernel, check: StoredCheck) -> dict[str, object]:
    # The other dimensions are axes of the arrays, which the test cuts to the small shapes.
    constants = {name: sizes for name, sizes in check["reduced_sizes"].items() if not name.startswith("axes")}
    shapes = [part[1] for part in read_signature(check["reduced_signature"]) if isinstance(part, tuple)]
    return {"kernel": kernel.module, "shape": check["shape"], "small_sizes": constants, "small_shapes": shapes}


def _benchmarks(selection: Selection) -> list[tuple[object, ...]]:
    """The smallest and the largest shape at which each kernel was timed, with its figures there."""
    pieces = [piece for region in selection.regions for piece in region["pieces"]]
    chosen: list[StoredTime] = []
    for kernel in selection.kernels:
        times = [time for piece in pieces if piece["candidate"] == kernel.candidate.id for time in piece["times"]]
        times.sort(key=lambda time: math.prod(time["shape"].values()))
        chosen += times[:1] + times[1:][-1:]
    return [
        (time["shape"], time["time_ms"], describe_evidence(time["evidence"], time["basis"]), time["speedup"])
        for time in chosen
    ]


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
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _describe_record(result: StoredResult) -> str:
    """The kernel's current figures, with their evidence."""
    if not result["time_ms"]:
        return f"{BASIS_WORDS[result['basis']]}, and never timed"
    speedup = f", {result['speedup']:.2f}× XLA's speed" if result["speedup"] else ""
    return describe_result_time(result) + speedup


def _caveats(selection: Selection) -> list[str]:
    candidates = [kernel.candidate for kernel in selection.kernels]
    result = candidates[0].result
    caveats = []
    if any(candidate.rank_key.tier != Tier.MEASURED for candidate in candidates):
        timing = "Its time is an estimate" if result["time_ms"] else "It was never timed"
        caveats.append(f"{timing}. Run benchmark.py on the device.")
    if any(candidate.result["basis"] == "lowered" for candidate in candidates):
        caveats.append("It was only lowered. The chip's own compiler has not seen it, and may refuse it.")
    if selection.has_many_shapes:  # Each kernel serves only where it beats XLA, and has had several checks.
        return caveats
    if beats_baseline(result) is False:
        caveats.append("It does not beat XLA.")
    was_checked_twice = result.get("confirmed") or candidates[0].run_result is not None
    if isinstance(selection.run, SearchRun) and not was_checked_twice:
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
