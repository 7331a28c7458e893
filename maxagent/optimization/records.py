"""What a profile holds."""

from typing import Any, Literal

from pydantic import BaseModel

from maxagent.judge.protocol.result import Basis, Evidence


class Site(BaseModel):
    """A statement's value, or a whole `__call__`. `span` has lines and columns in bytes, as Python's parser counts."""

    file: str
    span: tuple[int, int, int, int]
    is_method: bool
    owner: str  # The class or function around it.

    @property
    def line(self) -> int:
        return self.span[0]


class Cost(BaseModel):
    flops: float
    bytes: float
    bound: Literal["compute", "memory"]
    time_ms: float
    share: float
    file: str | None
    line: int | None


class Fusion(Cost):
    """One operation of the program, as XLA fuses it, with all its runs."""

    name: str
    module: str | None


class HotSpot(Cost):
    """A site with all its calls at one shape. Its FLOPs and bytes are the least that they need.

    `speedup_at_most` is the whole model's, if they ran at the roofline. `workload` is the file written for it.
    """

    name: str
    kind: str
    modules: list[str]
    calls: int
    speedup_at_most: float
    workload: str | None = None
    site: Site
    fingerprint: str
    shapes: list[tuple[tuple[int, ...], ...]] = []  # `dispatch.shapes_in` of its calls.
    source: str


class Profile(BaseModel):
    subject: str
    target: str
    evidence: Evidence
    basis: Basis
    time_ms: float
    peak_memory_bytes: int
    device_memory_bytes: int | None
    hot_spots: list[HotSpot]
    fusions: list[Fusion]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(
            mode="json", exclude={"hot_spots": {"__all__": {"site", "fingerprint", "shapes", "source"}}}
        )
