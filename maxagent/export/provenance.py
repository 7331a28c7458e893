"""An export's `provenance.json`. It leaves this machine, so it holds no local paths."""

import hashlib
import json
import shlex
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from maxagent.export.selection import ExportedKernel, Selection
from maxagent.judge import check_command_in_export
from maxagent.kernels.shapes import describe_shape
from maxagent.kernels.workload import Workload
from maxagent.local_paths import PathHider
from maxagent.runs import KernelRun, Store
from maxagent.source_files import encode_source

_MOST_ANCESTORS = 100
_FACTS_OF_AN_ANCESTOR = "id", "operator", "note", "time_ms", "speedup", "evidence", "basis"


def provenance(store: Store, selection: Selection, files: Mapping[str, str]) -> str:
    """The text of the file: all that the store knows of each kernel, and the command that judges it again."""
    first, *others = (_record_of(store, kernel, selection, files) for kernel in selection.kernels)
    if selection.has_many_shapes:
        shapes = {"run": selection.run.id, "regions": selection.regions, "notes": selection.notes}
        hide_paths = PathHider([store.folder, selection.workload.name])
        first |= {"other_kernels": others, "shapes": _with_texts_changed(shapes, hide_paths)}
    return json.dumps(first, indent=2) + "\n"


def _record_of(store: Store, kernel: ExportedKernel, selection: Selection, files: Mapping[str, str]) -> dict[str, Any]:
    candidate = kernel.candidate
    run = store.kernel_run(candidate.run)
    workload = Workload(**run.settings["workload"])
    lineage = [store.standings.get(candidate.id)]
    while lineage[-1].parent and len(lineage) < _MOST_ANCESTORS:
        lineage.append(store.standings.get(lineage[-1].parent))
    gain = store.gain_over_seed(candidate)
    record = {
        "candidate": candidate.id,
        "file": f"{kernel.module}.py",
        "run": run.id,
        "exported": datetime.now(UTC).isoformat(),
        "workload": {name: getattr(workload, name) for name in ("name", "shape", "dtype", "grad")},
        "target": run.target,
        "sha256": hashlib.sha256(encode_source(files[f"{kernel.module}.py"])).hexdigest(),
        "result": candidate.result,
        "run_result": candidate.run_result,
        "checks": kernel.checks,
        "gain": gain and vars(gain),
        "measurements": [vars(measurement) for measurement in store.standings.measurements(candidate.id)],
        "reviews": [review.to_json() for review in store.standings.reviews(candidate.id)],
        "lineage": [{name: getattr(ancestor, name) for name in _FACTS_OF_AN_ANCESTOR} for ancestor in lineage],
        "tool_versions": candidate.tool_versions,
        "reproduce": _check_command(run, kernel, selection),
    }
    # The note of a kernel that was given is its file.
    hide_paths = PathHider([store.folder, workload.name, lineage[-1].note])
    return dict(_with_texts_changed(record, hide_paths))


def _check_command(run: KernelRun, kernel: ExportedKernel, selection: Selection) -> str:
    """`reference.py` has only one of several shapes written into it."""
    words = shlex.split(check_command_in_export(run))
    if selection.has_many_shapes and "--shape" not in words:
        words += ["--shape", describe_shape(run.settings["workload"]["shape"])]
    return shlex.join(f"{kernel.module}.py" if word == "evolved.py" else word for word in words)


def _with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with `change` applied to every string in it but the keys."""
    if isinstance(value, dict):
        return {key: _with_texts_changed(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts_changed(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
