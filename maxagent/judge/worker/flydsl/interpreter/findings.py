"""What the interpreter notices about a kernel, beside its outputs."""

from dataclasses import dataclass
from typing import Literal

# An error can go wrong on the chip though the outputs were right here. A warning is unlikely to.
Severity = Literal["error", "warning"]
FindingKind = Literal["race", "out-of-range", "uninitialised", "writes-input"]


@dataclass(frozen=True)
class Finding:
    """A fault in a kernel, at a `line` of its file, or at 0 if that is unknown."""

    severity: Severity
    kind: FindingKind
    text: str
    line: int

    def __str__(self) -> str:
        return f"{self.text} (kernel.py, line {self.line})" if self.line else self.text


class Findings(dict[tuple[Severity, FindingKind, int], Finding]):
    """A collection that keeps the first finding of each severity and kind on each line."""

    def add(self, finding: Finding) -> None:
        self.setdefault((finding.severity, finding.kind, finding.line), finding)

    def of(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.values() if finding.severity == severity]
