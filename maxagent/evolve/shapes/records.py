"""Regions, times and checks as the store keeps them, and back."""

from collections.abc import Sequence
from typing import Any

from maxagent.evidence import describe_evidence
from maxagent.evolve.emitted.regions import Formula, Piece, Region, Signature
from maxagent.evolve.shapes.formulas import forward_signature
from maxagent.judge.protocol.task import Task
from maxagent.kernels.shapes import Shape, ShapeRange, SizeRange, describe_shape, highest
from maxagent.runs import StoredResult
from maxagent.runs.dispatch import StoredCheck, StoredPiece, StoredRanges, StoredRegion, StoredTime


def stored_ranges(ranges: ShapeRange) -> StoredRanges:
    return {name: list(sizes) for name, sizes in ranges.items()}


def read_ranges(stored: StoredRanges) -> ShapeRange:
    return {name: SizeRange(*sizes) for name, sizes in stored.items()}


def read_signature(stored: Sequence[Any]) -> Signature:
    """JSON has no tuples."""
    return tuple((part[0], tuple(part[1])) if isinstance(part, list | tuple) else part for part in stored)


def stored_region(ranges: ShapeRange, region: Region, pieces: list[StoredPiece]) -> StoredRegion:
    formulas = [formula._asdict() for formula in region.formulas]
    return StoredRegion(ranges=stored_ranges(ranges), signature=region.signature, formulas=formulas, pieces=pieces)


def read_region(stored: StoredRegion) -> Region:
    """A region whose pieces name their kernels by the ids of candidates."""
    return Region(
        highest(read_ranges(stored["ranges"])),
        read_signature(stored["signature"]),
        [Formula(**formula) for formula in stored["formulas"]],
        [Piece(piece["ranges"], piece["candidate"]) for piece in stored["pieces"]],
    )


def describe_piece(region: StoredRegion, piece: StoredPiece) -> str:
    return describe_shape(read_ranges(region["ranges"] | piece["ranges"]))


def describe_speed(piece: StoredPiece) -> str:
    """The least and the greatest of a kernel's speed-ups in a piece, with their evidence."""
    times = [time for time in piece["times"] if time["speedup"]]
    if not times:
        return "not compared with XLA"
    speedups = sorted(time["speedup"] or 0 for time in times)
    span = " to ".join(dict.fromkeys(f"{speedup:.2f}×" for speedup in (speedups[0], speedups[-1])))
    bound = "at most " if any(time["time_is_lower_bound"] for time in times) else ""
    return f"{bound}{span} XLA's speed, {describe_evidence(times[0]['evidence'], times[0]['basis'])}"


def stored_time(shape: Shape, result: StoredResult) -> StoredTime:
    return StoredTime(
        shape=shape,
        time_ms=result["time_ms"],
        speedup=result["speedup"],
        evidence=result["evidence"],
        basis=result["basis"],
        time_is_lower_bound=bool(result.get("time_is_lower_bound")),
    )


def stored_check(shape: Shape, task: Task, result: StoredResult, *, grad: bool) -> StoredCheck:
    """A passed check, with the smallest shape that it ran at. `grad` says whether `task` has the backward pass."""
    checked_sizes = result.get("checked_sizes")
    # A workload may be large, and so have axes that shrink apart, only with its backward pass.
    sizes = {name: size for name, size in (checked_sizes or [{}])[0].items() if name in task.dimensions}
    try:
        reduced = task.at(sizes)
    except (KeyError, ValueError):  # Another version of the judge chose these sizes.
        reduced, sizes = task.full, {}
    return StoredCheck(
        shape=shape,
        reason=result["reason"],
        full_shape_checked=result["full_shape_checked"],
        reduced_sizes={name: [task.dimensions[name].full, size] for name, size in sizes.items()},
        reduced_signature=forward_signature(reduced, grad=grad),
    )
