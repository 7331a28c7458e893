"""What the interpreter notices about a kernel, beside its outputs."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["race", "out-of-range", "uninitialised", "writes-input"]


@dataclass(frozen=True)
class Finding:
    """An `error` can go wrong on the chip though the outputs were right here. A `warning` is unlikely to."""

    severity: Literal["error", "warning"]
    kind: Kind
    text: str
    line: int

    def __str__(self) -> str:
        return self.text + f" (kernel.py, line {self.line})" * bool(self.line)


class Findings(dict[tuple[str, Kind, int], Finding]):
    """The first of each kind on each line."""

    def add(self, finding: Finding) -> None:
        self.setdefault((finding.severity, finding.kind, finding.line), finding)

    def of(self, severity: str) -> list[Finding]:
        return [one for one in self.values() if one.severity == severity]
