"""An export's `provenance.json`. It leaves this machine, so it holds no local paths."""

import hashlib
import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from maxagent.judge import check_command_in_export
from maxagent.kernels.workload import Workload
from maxagent.local_paths import PathHider
from maxagent.runs import Candidate, KernelRun, Store
from maxagent.source_files import encode_source

_MOST_ANCESTORS = 100
_FACTS_OF_AN_ANCESTOR = "id", "operator", "note", "time_ms", "speedup", "evidence", "basis"


def provenance(store: Store, run: KernelRun, workload: Workload, candidate: Candidate) -> str:
    """The text of the file: all that the store knows of a candidate, and the command that judges it again."""
    lineage = [store.standings.get(candidate.id)]
    while lineage[-1].parent and len(lineage) < _MOST_ANCESTORS:
        lineage.append(store.standings.get(lineage[-1].parent))
    gain = store.gain_over_seed(candidate)
    record = {
        "candidate": candidate.id,
        "run": run.id,
        "exported": datetime.now(UTC).isoformat(),
        "workload": {name: getattr(workload, name) for name in ("name", "shape", "dtype", "grad")},
        "target": run.target,
        "sha256": hashlib.sha256(encode_source(candidate.source)).hexdigest(),
        "result": candidate.result,
        "run_result": candidate.run_result,
        "gain": gain and vars(gain),
        "measurements": [vars(measurement) for measurement in store.standings.measurements(candidate.id)],
        "reviews": [review.to_json() for review in store.standings.reviews(candidate.id)],
        "lineage": [{name: getattr(ancestor, name) for name in _FACTS_OF_AN_ANCESTOR} for ancestor in lineage],
        "tool_versions": candidate.tool_versions,
        "reproduce": check_command_in_export(run),
    }
    # The note of a kernel that was given is its file.
    hide_paths = PathHider([store.folder, workload.name, lineage[-1].note])
    return json.dumps(_with_texts_changed(record, hide_paths), indent=2) + "\n"


def _with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with `change` applied to every string in it but the keys."""
    if isinstance(value, dict):
        return {key: _with_texts_changed(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts_changed(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
