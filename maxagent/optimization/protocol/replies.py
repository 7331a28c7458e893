"""What the optimizer's children answer."""

from dataclasses import dataclass

from maxagent.kernels.hardware import Ceilings
from maxagent.optimization.protocol.profiles import FusionCost, HotSpot


@dataclass(frozen=True)
class SubjectRefused:
    """The user's model or examples are at fault. The `message` is for the user, and names the fix."""

    message: str


@dataclass(frozen=True)
class ProfiledOperation:
    """One operation of a program, with the work of all its runs.

    `probe_calls` are the numbers of the probes' calls that it lies in, outermost first.
    """

    name: str
    flops: float
    nbytes: float
    probe_calls: list[int]


@dataclass(frozen=True)
class TimeBreakdown:
    """Where a program's time goes, before that is charged to lines. `seconds` is by the operations' names."""

    operations: list[ProfiledOperation]
    seconds: dict[str, float]
    peak_bytes: int
    notes: list[str]

    @property
    def total_seconds(self) -> float:
        """The whole time. It is never zero, so that shares can be taken of it."""
        return max(sum(self.seconds.values()), 1e-12)


@dataclass(frozen=True)
class ProfileReply:
    """The fields of a `Profile` that only a child can find."""

    time_ms: float
    peak_memory_bytes: int
    hot_spots: list[HotSpot]
    fusions: list[FusionCost]
    notes: list[str]


@dataclass(frozen=True)
class TracedSubject:
    """A subject's program and inputs have been written. `dtype` is that of its largest floating-point array."""

    dtype: str


@dataclass(frozen=True)
class DeviceTimes:
    """What a device measured of a traced subject. It measures its `ceilings` only if the hardware table lacks it."""

    breakdown: TimeBreakdown
    ceilings: Ceilings | None


@dataclass(frozen=True)
class PatchRejected:
    """A patch cannot be kept, for this reason."""

    reason: str


@dataclass(frozen=True)
class ModelSpeedup:
    """A patched model's speed as a multiple of the original's. `at_least` is the low end of its interval."""

    value: float
    at_least: float


@dataclass(frozen=True)
class PatchPassed:
    """A patched model passed these `checks`. It has a `speedup` from a device, or else an `estimated_time_ms`."""

    checks: list[str]
    speedup: ModelSpeedup | None = None
    estimated_time_ms: float | None = None
