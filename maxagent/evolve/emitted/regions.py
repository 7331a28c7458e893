"""Finding, from a call's arguments, the workload's sizes and the kernel that serves them.

A *signature* has a pair of dtype and shape for each array among the arguments, and each Python scalar as it is. Its
*extents* are the lengths of all axes and the whole-number scalars, in the order in which they come.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Signature = tuple[Any, ...]


def extents_of(signature: Signature) -> list[int]:
    extents: list[int] = []
    for argument in signature:
        if isinstance(argument, tuple):
            extents += argument[1]
        elif type(argument) is int:
            extents.append(argument)
    return extents


def with_extents(signature: Signature, extents: Sequence[int]) -> Signature:
    remaining = iter(extents)

    def resized(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return argument[0], tuple(next(remaining) for _ in argument[1])
        return next(remaining) if type(argument) is int else argument

    return tuple(map(resized, signature))


class Formula(NamedTuple):
    """The extent at `position` is `(times * the product of the sizes in names + plus) // over`."""

    position: int
    names: Sequence[str]
    times: int = 1
    plus: int = 0
    over: int = 1
    is_exact: bool = True  # The division leaves nothing, so the extent gives the product away.

    def at(self, shape: Mapping[str, int]) -> int:
        return (self.times * math.prod(shape[name] for name in self.names) + self.plus) // self.over


class Piece(NamedTuple):
    """The lowest size, the highest and the step for each name, and their kernel. Without one, the reference runs."""

    ranges: Mapping[str, Sequence[int]]
    kernel: str | None

    def holds(self, shape: Mapping[str, int]) -> bool:
        return all(
            low <= shape[name] <= high and shape[name] % step == 0 for name, (low, high, step) in self.ranges.items()
        )


class Region(NamedTuple):
    """One shape or one range: its largest `shape`, the `signature` there, and the `formulas` of what varies."""

    shape: Mapping[str, int]
    signature: Signature
    formulas: Sequence[Formula]
    pieces: Sequence[Piece]

    def signature_at(self, shape: Mapping[str, int]) -> Signature:
        extents = extents_of(self.signature)
        for formula in self.formulas:
            extents[formula.position] = formula.at(shape)
        return with_extents(self.signature, extents)

    def sizes_in(self, signature: Signature) -> dict[str, int]:
        """Those of the sizes that vary which can be read from a signature, whether or not they are in range."""
        extents = extents_of(signature)
        sizes: dict[str, int] = {}
        if len(extents) != len(extents_of(self.signature)):
            return sizes
        plainest_first = sorted(self.formulas, key=lambda formula: (len(formula.names), formula.times))
        for formula in 2 * plainest_first:  # One may need a size that a later one gives.
            unknown = [name for name in formula.names if name not in sizes]
            if formula.is_exact and len(unknown) == 1:
                factor = formula.times * math.prod(sizes.get(name, 1) for name in formula.names)
                size, rest = divmod(extents[formula.position] * formula.over - formula.plus, factor)
                if size > 0 and not rest:
                    sizes[unknown[0]] = size
        return sizes


def locate(regions: Sequence[Region], signature: Signature) -> tuple[dict[str, int], Piece | None]:
    """The values that the workload's `CONFIG` has for these arguments, and the piece that holds them, if any does."""
    fitting = []
    for region in regions:
        shape = {**region.shape, **region.sizes_in(signature)}
        expected = region.signature_at(shape)
        if expected == signature and (piece := next((piece for piece in region.pieces if piece.holds(shape)), None)):
            return shape, piece
        if extents_of(expected) == extents_of(signature):
            fitting.append(shape)
    partly_known = (sizes for region in regions if (sizes := region.sizes_in(signature)))
    return fitting[0] if fitting else next(partly_known, {}), None
