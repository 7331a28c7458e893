"""What a profile holds."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from maxagent.evidence import Basis, Evidence


class SourceSite(BaseModel):
    """A place in a model's source that a kernel could stand in for: a statement's value, or a whole `__call__`.

    `span` has the first line and column and the last line and column. Columns count bytes, as Python's parser does.
    """

    file: str
    span: tuple[int, int, int, int]
    is_method: bool
    owner: str  # The top-level class or function around it.

    @property
    def line(self) -> int:
        return self.span[0]


class Cost(BaseModel):
    """The work and the time of a part of a model. `share` is its part of the whole time."""

    flops: float
    bytes: float
    bound: Literal["compute", "memory"]
    time_ms: float
    share: float
    file: str | None
    line: int | None


class FusionCost(Cost):
    """One operation of the program, as XLA fuses it, with all its runs."""

    name: str
    module: str | None


class SizeCoverage(BaseModel):
    """An axis of a hot spot's input that follows the model's batch or length, and the lengths that it may have."""

    name: str
    input: int
    axis: int
    smallest: int
    largest: int
    step: int

    def __str__(self) -> str:
        steps = f" in steps of {self.step}" if self.step > 1 and self.smallest < self.largest else ""
        return f"{self.name} {self.smallest}..{self.largest}{steps}"


class Coverage(BaseModel):
    """What a kernel for a hot spot may stand in for, as `dispatch.Checked` describes. Numbers are expressions."""

    traces: dict[str, list[str]]
    sizes: list[SizeCoverage]
    outputs: list[int]
    batch_axes: tuple[Sequence[int | None], Sequence[int]] | None

    def describe(self) -> str:
        """Its sizes in words, such as `batch 1..4 or a multiple, length 256..2048`."""
        ranges = list(map(str, self.sizes))
        if self.batch_axes:
            ranges[0] = f"any {self.sizes[0].name}" if self.sizes[0].smallest == 1 else f"{ranges[0]} or a multiple"
        return ", ".join(ranges) or "the example's shapes only"


class HotSpot(Cost):
    """A site with all its calls at one shape. Its FLOPs and bytes are the least that those calls need.

    `speedup_at_most` is the whole model's, if they ran at the roofline. `source` is the site as a workload, and
    `workload` is the file that this was written to. `coverage` lets a patch's `Kernel` know the calls.
    """

    name: str
    kind: str
    modules: list[str]
    calls: int
    speedup_at_most: float
    workload: str | None = None
    site: SourceSite
    coverage: Coverage
    source: str


class Profile(BaseModel):
    """Where a model or a workload spends its time on a target: in a forward pass, or if `train` in a step."""

    subject: str
    train: bool
    target: str
    evidence: Evidence
    basis: Basis
    time_ms: float
    peak_memory_bytes: int
    device_memory_bytes: int | None
    hot_spots: list[HotSpot]
    fusions: list[FusionCost]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        only_for_patching = {"site", "coverage", "source"}
        return self.model_dump(mode="json", exclude={"hot_spots": {"__all__": only_for_patching}})
