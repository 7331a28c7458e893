"""What `doctor` reports."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class DoctorFinding:
    """The state of one package, protection or target. A `warning` limits maxagent here; a `problem` stops a job."""

    name: str
    status: Literal["ok", "warning", "problem"]
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """All that `doctor` found. `fix` is a shell command that mends the packages, if any need it."""

    findings: list[DoctorFinding]
    fix: str | None = None

    @property
    def healthy(self) -> bool:
        """Whether no finding is a problem."""
        return all(finding.status != "problem" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"healthy": self.healthy, **dataclasses.asdict(self)}
