"""What a survey, which interprets a sample of a FlyDSL program's workgroups, finds out about the whole program."""

from pydantic import BaseModel

_ENOUGH_WORKGROUPS = 2
_ENOUGH_TRIPS = 2


class SurveySummary(BaseModel):
    """A program's shape and work in brief, by which a run at a reduced shape is held against the full one."""

    structure: str  # A digest of the operations. It leaves out index arithmetic, which changes with every size.
    grids: list[int]  # The number of workgroups along each axis of each launch.
    trips: list[int]  # The most trips that each loop takes.
    tile: list[int]  # How much of each axis of the first output one workgroup writes.
    flops: float
    read_shares: list[float]  # The bytes that are read from each input, over its size.
    written_shares: list[float]  # The bytes that are written to each output, over its size.
    can_be_sampled: bool  # What a workgroup writes is final, and depends on no other.
    seconds: float  # How long it takes to interpret the program once.

    def speaks_for(self, full: "SurveySummary") -> bool:
        """Whether this is the same code, and still takes several workgroups and trips wherever `full` does."""
        if self.structure != full.structure or len(self.grids) != len(full.grids):
            return False
        has_workgroups = _has_enough(self.grids, full.grids, _ENOUGH_WORKGROUPS)
        return has_workgroups and _has_enough(self.trips, full.trips, _ENOUGH_TRIPS)


def _has_enough(counts: list[int], full_counts: list[int], enough: int) -> bool:
    return all(count >= min(full, enough) for count, full in zip(counts, full_counts, strict=True))
