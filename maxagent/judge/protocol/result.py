"""A verdict, with its figures and its evidence."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, cast

from maxagent.evidence import Basis, Evidence
from maxagent.judge.protocol.diagnosis import KernelDiagnosis

if TYPE_CHECKING:  # Workers import this module, and have no use for the store.
    from maxagent.runs import StoredResult

Verdict = Literal["correct", "wrong", "invalid", "timeout", "crashed", "unverified"]

InputShapes = list[list[int]]  # The shape of each of a workload's array inputs, in one check.


class Roofline(TypedDict):
    """The work and the peaks from which a roofline's time comes."""

    flops: float
    bytes: int
    peak_flops_per_second: float
    peak_bytes_per_second: float


@dataclass(frozen=True)
class CheckResult:
    """The judge's verdict on one kernel.

    A kernel that failed has no figures, and one for a target without `evidence` has no times. `basis` says how the
    target judges, so a kernel that failed before it got that far has one too. The intervals are 95% confidence
    intervals of measurements.
    """

    verdict: Verdict
    reason: str
    target: str
    evidence: Evidence | None
    basis: Basis = field(default="compiled", kw_only=True)
    time_ms: float | None = None
    baseline_ms: float | None = None
    roofline_ms: float | None = None
    speedup: float | None = None
    roofline_fraction: float | None = None
    kernel_share: float | None = None
    checked_shapes: list[InputShapes] = field(default_factory=list)  # An entry for each check that ran.
    full_shape_checked: bool = False
    flops_source: Literal["get_flops", "jaxpr"] | None = None
    vmem_bytes: int | None = None
    notes: list[str] = field(default_factory=list)
    time_is_lower_bound: bool = False
    time_interval_ms: list[float] | None = None
    speedup_interval: list[float] | None = None
    diagnosis: KernelDiagnosis = field(default_factory=KernelDiagnosis)
    cached: bool = False
    confirmed: bool = False  # A search's winner, after it was judged a second time.
    checked_sizes: list[dict[str, int]] = field(default_factory=list)  # The dimensions that each check had shrunk.
    roofline: Roofline | None = None
    seed_speedup: float | None = None  # From a timing in turns with the kernel that it was bred from.
    seed_speedup_interval: list[float] | None = None

    def with_notes(self, *notes: str) -> "CheckResult":
        """A copy with more notes."""
        return dataclasses.replace(self, notes=[*self.notes, *notes])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "CheckResult":
        """The result that `to_json` gave, as the store returns it."""
        return cls(**stored)

    def to_json(self) -> "StoredResult":
        return cast("StoredResult", dataclasses.asdict(self))


class Rejected(Exception):
    """A stage has reached a verdict, so the later ones do not run. Keywords go into its diagnosis."""

    def __init__(self, verdict: Verdict, reason: str, **diagnosis: Unpack[KernelDiagnosis]) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.reason = reason
        self.diagnosis: KernelDiagnosis = diagnosis
