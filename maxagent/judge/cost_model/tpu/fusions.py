"""The time of the operations that XLA compiles itself, which run as one fusion after another."""

import collections
from dataclasses import dataclass, field

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.protocol.diagnosis import Bound
from maxagent.kernels.hardware import TpuChip

# Bookkeeping on arrays this small, such as group sizes, cannot decide a ranking. It is never a blind spot.
NEGLIGIBLE_BYTES = 2**16


@dataclass(frozen=True)
class XlaTime:
    """The total time of the operations that are left to XLA."""

    seconds: float
    link_seconds: float  # The part of `seconds` that goes to transfers between devices.
    traffic_seconds: float  # However well prefetches overlap, the program takes this long.
    bound: Bound
    blind_spots: set[str]


@dataclass(frozen=True)
class TimedOperation:
    """A fusion, a copy or a kernel, with the totals of all its runs.

    `scopes` are the named scopes of its parts, the heaviest first.
    """

    name: str
    scopes: list[str]
    flops: float
    nbytes: float
    seconds: float
    memory_seconds: float
    bound: Bound


@dataclass
class Timeline:
    """The operations of a program or of a part of one, which run one after another."""

    operations: list[TimedOperation] = field(default_factory=list)
    link_seconds: float = 0.0
    peak_bytes: float = 0.0  # The most that the values between its fusions take at once.
    blind_spots: set[str] = field(default_factory=set)
    kernel_scopes: dict[int, str] = field(default_factory=dict)  # The keys are the `id`s of the kernels' equations.

    @property
    def seconds(self) -> float:
        return self.link_seconds + sum(operation.seconds for operation in self.operations)

    def extend(self, inner: "Timeline") -> None:
        """Append the timeline of a loop, a branch or a `shard_map`."""
        self.operations += inner.operations
        self.link_seconds += inner.link_seconds
        self.peak_bytes = max(self.peak_bytes, inner.peak_bytes)
        self.blind_spots |= inner.blind_spots
        self.kernel_scopes |= inner.kernel_scopes

    def add_transfer(self, sent_bytes: float, rates: TpuRates) -> None:
        """Charge for what one device sends to the others."""
        if rates.link_bytes_per_second is not None:
            self.link_seconds += sent_bytes / rates.link_bytes_per_second
        elif sent_bytes:
            self.blind_spots.add("transfers between chips are not counted")

    def total(self) -> XlaTime:
        seconds_by_bound: dict[Bound, float] = collections.defaultdict(float, {"memory": 0.0})
        for operation in self.operations:
            seconds_by_bound[operation.bound] += operation.seconds
        return XlaTime(
            seconds=self.seconds,
            link_seconds=self.link_seconds,
            traffic_seconds=sum(operation.memory_seconds for operation in self.operations),
            bound=longest_part(seconds_by_bound),
            blind_spots=self.blind_spots,
        )


def longest_part(seconds_by_bound: dict[Bound, float]) -> Bound:
    """What sets the pace for most of the time."""
    return max(seconds_by_bound, key=lambda bound: seconds_by_bound[bound])


@dataclass(frozen=True)
class FusionSummary:
    """What one run of a fusion does. `moved_bytes` is its traffic with main memory."""

    name: str
    scopes: list[str]
    flops: float
    work: Work
    moved_bytes: float
    iterations_per_launch: int  # In an unrolled loop, the elementwise work of several iterations is one fusion.


class FusionTimer:
    """Times fusions and copies that run `repeats` times, and that XLA divides over `devices`."""

    def __init__(self, chip: TpuChip, fitted: FittedConstants) -> None:
        self._chip, self._fitted = chip, fitted
        self.rates = TpuRates.of(chip, "bfloat16")

    def fusion(self, fusion: FusionSummary, repeats: float, devices: int) -> TimedOperation:
        memory_seconds = fusion.moved_bytes / self.rates.bytes_per_second / devices
        cycles = fusion.work.cycles(self._chip.units, self._fitted)
        compute_seconds = cycles * self.rates.seconds_per_bundle / self._chip.cores / devices
        seconds = max(compute_seconds, memory_seconds + self._fitted.fusion_overlap_loss * compute_seconds)
        seconds += self._fitted.fusion_start_seconds / fusion.iterations_per_launch
        return TimedOperation(
            name=fusion.name,
            scopes=fusion.scopes,
            flops=repeats * fusion.flops,
            nbytes=repeats * fusion.moved_bytes,
            seconds=repeats * seconds,
            memory_seconds=repeats * memory_seconds,
            bound="compute" if compute_seconds > memory_seconds else "memory",
        )

    def copy(self, scope: str, moved_bytes: float, repeats: float, devices: int) -> TimedOperation:
        memory_seconds = repeats * moved_bytes / self.rates.bytes_per_second / devices
        return TimedOperation(
            name="copy",
            scopes=[scope],
            flops=0,
            nbytes=repeats * moved_bytes,
            seconds=memory_seconds + repeats * self._fitted.fusion_start_seconds,
            memory_seconds=memory_seconds,
            bound="memory",
        )
