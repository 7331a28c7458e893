"""What a kernel launch does, in the counts that the time model needs."""

from dataclasses import dataclass


@dataclass
class WaveCounts:
    """What waves did: either the total of several waves, or the mean of one."""

    operations: float = 0  # It counts operations of the IR, and not instructions.
    mfmas: float = 0
    flops: float = 0  # It counts those of MFMAs alone.
    barriers: float = 0
    lds_cycles: float = 0  # It includes the cycles that bank conflicts add.
    sector_bytes: float = 0  # It is the size of the cache sectors that accesses to global memory touch.
    # The rest are the bytes that a single lane of each wave moves.
    global_load_bytes: float = 0
    global_store_bytes: float = 0
    global_atomic_bytes: float = 0
    lds_access_bytes: float = 0

    @property
    def global_write_bytes(self) -> float:
        return self.global_store_bytes + self.global_atomic_bytes

    def divided_by(self, divisor: int) -> "WaveCounts":
        return WaveCounts(**{name: count / divisor for name, count in vars(self).items()})


@dataclass(frozen=True)
class LaunchSummary:
    """One launch of a kernel, as a sample of its workgroups shows it."""

    workgroups: int
    waves_per_workgroup: int
    lds_bytes: int  # What a workgroup has, both static and dynamic.
    per_wave: WaveCounts
    imbalance: float  # The work of the busiest workgroup, divided by the mean.
    most_trips: int  # The iterations of the longest loop, or 1 if it has none.
    memory_bytes: float  # The traffic with main memory. What is read again is taken to come from a cache.
