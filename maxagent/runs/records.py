"""What the store holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from maxagent.runs.standings import (
    COMPILED_BOUND,
    COMPILED_ESTIMATE,
    FAILED,
    LOWERED_BOUND,
    LOWERED_ESTIMATE,
    MEASURED,
    UNTIMED,
)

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
        """Sorts best first. Times of different kinds, as `standings.py` lists them, are never compared."""
        result = self.result
        if not self.is_correct or result["time_ms"] is None:
            return UNTIMED if self.is_correct else FAILED, 0.0, self.number
        is_lowered = result["basis"] == "lowered"
        if result.get("time_is_lower_bound"):
            kind = LOWERED_BOUND if is_lowered else COMPILED_BOUND
        elif result["evidence"] == "measured":
            kind = MEASURED
        else:
            kind = LOWERED_ESTIMATE if is_lowered else COMPILED_ESTIMATE
        return kind, result["time_ms"], self.number

    def to_json(self) -> dict[str, Any]:
        lineage = {"parent": self.parent, "operator": self.operator, "note": self.note}
        return {"id": self.id, "path": str(self.path), **lineage, **self.result}
