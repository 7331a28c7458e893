"""From a region's traces at several sizes to one workload, and to all that a kernel for it may stand in for.

The traces fall into forms, each with one structure. The workload is written from one form. Another form counts only if
it gives the workload's results, and so does the claim that a batch can be taken in pieces.
"""

import collections
import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr

from maxagent.kernels.worker.drafter import Size, Unexplained, formula
from maxagent.optimization.emitted.batches import BatchAxes
from maxagent.optimization.emitted.matching import Trace, describe
from maxagent.optimization.protocol.profiles import Coverage, SizeCoverage, SourceSite
from maxagent.optimization.worker.equivalence import Equivalence
from maxagent.optimization.worker.resizing import RegionAt
from maxagent.optimization.worker.workloads import InputAxis, RegionInput, WorkloadWriter, lengths_along


class _Point(NamedTuple):
    """A region at one size. `jaxpr` takes its inputs as arguments, and returns the results that a kernel must give."""

    batch: int
    length: int
    trace: Trace
    jaxpr: Any


class OtherGradient(Exception):
    """The workload gives a region's values, but not its gradient."""


def cover(
    site: SourceSite, inputs: Sequence[RegionInput], traces: Sequence[RegionAt], *, train: bool = False
) -> tuple[str, Coverage]:
    """The workload's source, and what a kernel for it may stand in for. Raises `OtherGradient` only with `train`."""
    example = traces[0].traced
    outputs = results_worth_a_kernel(example)
    points = [
        _Point(batch, length, describe(traced), as_function(traced, outputs))
        for batch, length, traced in traces
        if _types_of(traced) == _types_of(example)
    ]
    # Drafts keep a batch of two as it is. A kernel for one sample takes any batch, if that can be taken in pieces.
    singles = [point for point in points if (point.batch, point.length) == (1, points[0].length)]
    for anchor in singles if points[0].batch == 2 else []:
        with contextlib.suppress(Unexplained):
            source, coverage = _cover(site, inputs, points, anchor, outputs, train)
            is_for_samples = coverage.batch_axes and coverage.sizes[0].largest == 1
            if is_for_samples and points[0].trace.structure in coverage.traces:
                return source, coverage
    # What no formula explains often follows only the length, as a strided convolution's padding does.
    for some in points, [point for point in points if point.length == points[0].length]:
        with contextlib.suppress(Unexplained):
            return _cover(site, inputs, some, points[0], outputs, train)
    return _cover(site, inputs, points[:1], points[0], outputs, train)


def results_worth_a_kernel(traced: ClosedJaxpr) -> list[int]:
    """The places of a region's results, but for a large step on the way to the others, such as attention's weights.

    Models seldom use such a result, and a kernel gains by never holding it.
    """
    results = traced.jaxpr.outvars
    sizes = [math.prod(result.aval.shape) for result in results]
    largest = sizes.index(max(sizes))
    is_step = any(operand is results[largest] for equation in traced.jaxpr.eqns for operand in equation.invars)
    is_left = is_step and sizes[largest] > sum(sizes) - sizes[largest] > 0
    return [place for place in range(len(results)) if not (is_left and place == largest)]


def as_function(traced: ClosedJaxpr, outputs: Sequence[int]) -> Any:
    """A region's jaxpr, with the arrays that it closes over as the arguments, and only these of its results."""
    jaxpr = traced.jaxpr
    return jaxpr.replace(constvars=[], invars=list(jaxpr.constvars), outvars=[jaxpr.outvars[at] for at in outputs])


def _types_of(traced: ClosedJaxpr) -> list[Any]:
    sides = traced.jaxpr.constvars, traced.jaxpr.outvars
    return [[(variable.aval.ndim, variable.aval.dtype) for variable in side] for side in sides]


def _cover(
    site: SourceSite,
    inputs: Sequence[RegionInput],
    points: list[_Point],
    anchor: _Point,
    outputs: list[int],
    train: bool,
) -> tuple[str, Coverage]:
    """Write the workload at the sizes of `anchor`, which are the largest that its kernel is to take."""
    sizes = _sizes_of(points)
    forms = collections.defaultdict(list)
    for point in sorted(points, key=lambda point: point is not anchor):
        forms[point.trace.structure].append(point)
    own = forms.pop(anchor.trace.structure)
    writer = WorkloadWriter(site, inputs, sizes)
    source = writer.source([point.jaxpr for point in own], seen_in=points[0].jaxpr)
    traces = {anchor.trace.structure: _numbers_of(own, sizes)}

    equivalence = Equivalence(source, lambda jaxpr: writer.source([jaxpr], seen_in=points[0].jaxpr))
    if train and equivalence.changes_gradient(min(own, key=_work).jaxpr):
        raise OtherGradient
    batch_axes = _batch_axes(points, sizes)
    shortest = min(point.length for point in own)
    batched = [point for point in points if point.batch > 1 and point.length >= shortest]
    several = min(batched, key=_work, default=None)
    if not (batch_axes and several and equivalence.holds(several.jaxpr, batch_axes, several.batch)):
        batch_axes = None
    covered = list(own)
    for structure, form in forms.items():
        smallest = min(form, key=_work)
        if equivalence.holds(smallest.jaxpr, batch_axes, smallest.batch if batch_axes else 1):
            with contextlib.suppress(Unexplained):
                traces[structure] = _numbers_of(form, sizes)
                covered += form

    ranges = []
    for name, axis in sizes.items():
        lengths = lengths_along([point.jaxpr for point in covered], axis).values
        is_written_for_one = lengths_along([point.jaxpr for point in own], axis).is_fixed
        smallest_length = lengths[0] if is_written_for_one else min(lengths)
        step = math.gcd(*lengths)  # An axis may hold each sample's heads too, and a piece must have all of them.
        ranges.append(
            SizeCoverage(name=name, **axis._asdict(), smallest=smallest_length, largest=lengths[0], step=step)
        )
    return source, Coverage(traces=traces, sizes=ranges, outputs=outputs, batch_axes=batch_axes)


def _work(point: _Point) -> int:
    return point.batch * point.length**2


def _sizes_of(points: list[_Point]) -> dict[str, InputAxis]:
    """Name as few of the inputs' axes as explain all that change. One that follows the batch comes first."""
    jaxprs = [point.jaxpr for point in points]
    axes = [InputAxis(number, axis) for number, given in enumerate(jaxprs[0].invars) for axis in range(given.aval.ndim)]
    follows = {
        "batch": [point.batch for point in points],
        "length": [point.length for point in points],
        "tokens": list(range(len(points))),  # Whatever else changes.
    }
    named: dict[Size, str] = {}
    sizes = {}
    for name, causes in follows.items():
        for axis in axes:
            size = lengths_along(jaxprs, axis)
            if not size.is_fixed and len(set(zip(causes, size.values, strict=True))) == len(set(causes)):
                try:
                    formula(size, named)
                except Unexplained:
                    if name in sizes:
                        raise
                    named[size], sizes[name] = name, axis
    return sizes


def _batch_axes(points: list[_Point], sizes: dict[str, InputAxis]) -> BatchAxes | None:
    """The one axis of each array that grows with the batch, if every result has one. It may hold other things too."""
    pairs = [(one, more) for one in points for more in points if one.length == more.length and one.batch < more.batch]
    if not pairs or not sizes:
        return None
    one, more = pairs[0]

    def growing(before: Any, after: Any) -> list[int]:
        return [axis for axis in range(before.aval.ndim) if before.aval.shape[axis] != after.aval.shape[axis]]

    inputs = list(map(growing, one.jaxpr.invars, more.jaxpr.invars))
    outputs = list(map(growing, one.jaxpr.outvars, more.jaxpr.outvars))
    first = next(iter(sizes.values()))
    if any(len(axes) > 1 for axes in inputs) or any(len(axes) != 1 for axes in outputs):
        return None
    if inputs[first.input] != [first.axis] or ("tokens" in sizes and len(sizes) > 1):
        return None
    return BatchAxes([axes[0] if axes else None for axes in inputs], [axes[0] for axes in outputs])


def _numbers_of(form: list[_Point], sizes: dict[str, InputAxis]) -> list[str]:
    """Each number of a form's traces as an expression in the sizes. Raises `Unexplained`."""
    named = {lengths_along([point.jaxpr for point in form], axis): name for name, axis in sizes.items()}
    columns = zip(*(point.trace.numbers for point in form), strict=True)
    numbers = [formula(Size.of(values), named) for values in columns]
    # A formula for a float may be only near, as `1 / length` is to `1 / (length - 1)`.
    numbers_at = eval(f"lambda {', '.join(sizes)}: [{', '.join(numbers)}]")
    for point in form:
        if not point.trace.has_numbers(
            numbers_at, [lengths_along([point.jaxpr], axis).full for axis in sizes.values()]
        ):
            raise Unexplained(point.trace.numbers for point in form)
    return numbers
