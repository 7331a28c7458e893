"""How a workload's arguments follow its sizes, which an export must know to tell the sizes from a call."""

import itertools
import math
from collections.abc import Sequence

from maxagent.errors import InputError
from maxagent.evolve.emitted import regions
from maxagent.evolve.emitted.regions import Formula, Region, extents_of, with_extents
from maxagent.judge.protocol.task import Signature
from maxagent.kernels.shapes import Shape, ShapeRange, describe_shape, highest, varying

_LARGEST_DIVISOR = 4096

Sample = tuple[Shape, regions.Signature]


def forward_signature(signature: Signature, *, grad: bool) -> regions.Signature:
    """The arguments that a user passes. With `grad`, the judge's end with cotangents and with the count of those."""
    arguments: list[object] = [(spec.dtype, tuple(spec.shape)) for spec in signature.inputs]
    for position, scalar in sorted(signature.static_inputs.items()):
        arguments.insert(position, scalar)
    return tuple(arguments[: -int(str(arguments[-1])) - 1] if grad else arguments)


def fit_region(ranges: ShapeRange, samples: Sequence[Sample]) -> Region:
    """A region without pieces that gives the signature of each sample, of which one is at the range's highest shape."""
    top = highest(ranges)
    signature = next(signature for shape, signature in samples if shape == top)
    problem = f"No one function can serve {describe_shape(ranges)}"
    fix = "Give --shape once for each shape that you need."
    for shape, other in samples:
        extents = extents_of(other)
        if len(extents) != len(extents_of(signature)) or with_extents(signature, extents) != other:
            raise InputError(f"{problem}: at {describe_shape(shape)}, more than its arguments' sizes change. {fix}")

    shapes = [shape for shape, _ in samples]
    formulas = []
    for position, values in enumerate(zip(*(extents_of(other) for _, other in samples), strict=True)):
        if len(set(values)) > 1:
            formula = _fit(position, varying(ranges), shapes, values)
            if formula is None:
                raise InputError(f"{problem}: a length of {max(values)} is no multiple or part of its sizes. {fix}")
            formulas.append(formula)
    region = Region(top, signature, formulas, [])
    if hidden := [name for name in varying(ranges) if name not in region.sizes_in(signature)]:
        raise InputError(f"{problem}, since a call's arguments do not show {hidden[0]}. Give that one a single size.")
    return region


def _fit(position: int, names: list[str], shapes: list[Shape], values: Sequence[int]) -> Formula | None:
    """The formula that gives the values, with the smallest divisor and then the fewest names."""
    subsets = [subset for count in range(len(names)) for subset in itertools.combinations(names, count + 1)]
    for over, subset in itertools.product(range(1, _LARGEST_DIVISOR + 1), subsets):
        points = sorted(
            (math.prod(shape[name] for name in subset), value) for shape, value in zip(shapes, values, strict=True)
        )
        (least, first), (most, last) = points[0], points[-1]
        times = round(over * (last - first) / (most - least)) if most > least else 0
        offsets = [value * over - times * product for product, value in points]
        possible = range(max(offsets), min(offsets) + over)
        if times > 0 and possible:
            plus = next(plus for plus in (0, over - 1, possible[0]) if plus in possible)  # It rounds down, or up.
            return Formula(position, list(subset), times, plus, over, is_exact=set(offsets) == {plus})
    return None
