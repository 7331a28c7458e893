"""What the store holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from maxagent.runs.standings import ESTIMATED, FAILED, LOWER_BOUND, MEASURED, UNTIMED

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
    """One judged kernel. `number` counts from 0 within its run, and `result` holds the `check` fields."""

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

    @property
    def is_correct(self) -> bool:
        return bool(self.result["verdict"] == "correct")

    @property
    def rank_key(self) -> tuple[int, float, int]:
        """Sorts best first. Measurements, estimates and lower bounds are never compared with each other."""
        result = self.result
        if not self.is_correct or result["time_ms"] is None:
            return UNTIMED if self.is_correct else FAILED, 0.0, self.number
        kind = MEASURED if result["evidence"] == "measured" else ESTIMATED
        return LOWER_BOUND if result.get("time_is_lower_bound") else kind, result["time_ms"], self.number

    def to_json(self) -> dict[str, Any]:
        lineage = {"parent": self.parent, "operator": self.operator, "note": self.note}
        return {"id": self.id, "path": str(self.path), **lineage, **self.result}
