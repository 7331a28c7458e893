"""What the store holds."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from maxagent.runs.ranking import Rank, rank_of

Decision = Literal["approved", "rejected"]
RunKind = Literal["evolve", "check", "migrate"]


@dataclass(frozen=True)
class Run:
    """One job. `subject` is its workload or source tree, and `settings` is what repeating it takes."""

    id: str
    kind: RunKind
    created: str
    subject: str
    target: str | None
    settings: dict[str, Any]
    result: dict[str, Any] | None


@dataclass(frozen=True)
class Candidate:
    """One judged kernel. `number` counts from 0 within its run, and `result` holds its current `check` fields.

    Once `maxagent measure` has given it a verdict, that is its `result`, and `run_result` is what its run had found.
    """

    id: str
    run: str
    number: int
    parent: str | None
    operator: str
    note: str
    source: str
    path: Path
    result: dict[str, Any]
    tool_versions: dict[str, str]
    run_result: dict[str, Any] | None = None
    decision: Decision | None = None

    @property
    def is_correct(self) -> bool:
        return bool(self.result["verdict"] == "correct")

    @property
    def rank_key(self) -> Rank:
        return rank_of(self.result, self.number)

    def as_in_its_run(self) -> Self:
        """Without any later measurement."""
        return dataclasses.replace(self, result=self.run_result or self.result, run_result=None)

    def to_json(self) -> dict[str, Any]:
        lineage = {"parent": self.parent, "operator": self.operator, "note": self.note}
        return {"id": self.id, "path": str(self.path), **lineage, **self.result, "decision": self.decision}


def current_result(in_run: dict[str, Any], on_device: dict[str, Any] | None) -> dict[str, Any]:
    """A device's later verdict gives every figure. What only a compiler or an estimate can tell is kept beside them."""
    if on_device is None or on_device["verdict"] != "correct":
        return on_device or in_run
    return on_device | {
        "diagnosis": in_run.get("diagnosis", {}) | on_device.get("diagnosis", {}),
        "vmem_bytes": on_device.get("vmem_bytes") or in_run.get("vmem_bytes"),
        "confirmed": in_run.get("confirmed", False),
    }
