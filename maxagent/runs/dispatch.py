"""Which kernel serves which shapes, as the outcome of a job with several shapes keeps it. These types describe JSON."""

from collections.abc import Sequence
from typing import Any, TypedDict

from maxagent.evidence import Basis, Evidence

StoredRanges = dict[str, list[int]]  # For each name, the lowest size, the highest and the step.
StoredSignature = Sequence[Any]  # The dtype and the shape of each array, and the value of each Python scalar.


class StoredTime(TypedDict):
    """A kernel's figures at one shape."""

    shape: dict[str, int]
    time_ms: float | None
    speedup: float | None
    evidence: Evidence | None
    basis: Basis
    time_is_lower_bound: bool


class StoredPiece(TypedDict):
    """Some of a region's sizes, and the id of the candidate that serves them. Without one, the reference does."""

    ranges: StoredRanges  # Only of the sizes that vary in the region.
    candidate: str | None
    times: list[StoredTime]  # Smallest shape first.


class StoredRegion(TypedDict):
    """One shape or one range. `signature` is that of its largest shape, and `formulas` have the fields of `Formula`."""

    ranges: StoredRanges
    signature: StoredSignature
    formulas: list[dict[str, Any]]
    pieces: list[StoredPiece]


class StoredCheck(TypedDict):
    """A check that a kernel passed at `shape`, and the smallest shape that stood in for that one."""

    shape: dict[str, int]
    reason: str
    full_shape_checked: bool
    reduced_sizes: dict[str, list[int]]  # The full and the reduced size of each of the judge's dimensions that shrank.
    reduced_signature: StoredSignature


class StoredDispatch(TypedDict):
    """The regions, of which the first that holds a shape counts, and each candidate's checks by its id."""

    regions: list[StoredRegion]
    checks: dict[str, list[StoredCheck]]
    notes: list[str]
