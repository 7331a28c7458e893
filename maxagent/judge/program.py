"""What a traced candidate does, as plain data: the input of the score and of the time model."""

from pydantic import BaseModel


class StepGroup(BaseModel):
    """Grid steps that behave alike.

    `body_runs` is how much of the body a step executes, where 1 is every instruction once: a skipped branch
    lowers it and an inner loop raises it.
    """

    count: int
    body_runs: float
    fetched_bytes: int


class KernelCall(BaseModel):
    """One `pallas_call`, which the program runs `repeats` times."""

    identity: int  # Calls of one jitted helper share their kernel, and so their schedule.
    repeats: int
    grid: tuple[int, ...]
    step_groups: list[StepGroup]
    written_bytes: int
    unhidden_bytes: int  # The first fetch and the last write, which no computation overlaps.
    buffer_bytes: int
    vmem_limit_bytes: int | None
    has_parallel_axis: bool
    flops: float
    matrix_flops: float
    operand_bytes: int
    # How blocks relate to their arrays. A check at a reduced shape counts only if this stays the same.
    tiling: list[str]
    fault: str | None
    blind_spots: list[str]


class Program(BaseModel):
    kernels: list[KernelCall]
    outside_flops: float
    outside_matrix_flops: float
    outside_bytes: float
    operations: list[str]

    @property
    def flops(self) -> float:
        return self.outside_flops + sum(call.repeats * call.flops for call in self.kernels)

    @property
    def grid_steps(self) -> int:
        return sum(call.repeats * group.count for call in self.kernels for group in call.step_groups)

    def kernel_share(self, compute_bound: bool) -> float:
        if compute_bound:
            return 1 - self.outside_flops / self.flops if self.flops else 0.0
        inside = sum(call.repeats * call.operand_bytes for call in self.kernels)
        return inside / (inside + self.outside_bytes) if inside else 0.0
