"""Finding the ways in which a workload can be made smaller and still be the same task."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from maxagent.judge.protocol.named_sizes import named_sizes
from maxagent.judge.protocol.task import ShrinkableDimension, Signature
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs

_LONG_AXIS = 256
_SECONDS_PER_DIAL = 1.0
_LANES = 128


def find_shrinkable_dimensions(
    file: WorkloadFile, full: Signature, traced: ClosedJaxpr, integers: dict[int, np.ndarray]
) -> dict[str, ShrinkableDimension]:
    return _Finder(file, full, traced, integers).find()


class _Finder:
    def __init__(self, file: WorkloadFile, full: Signature, traced: ClosedJaxpr, integers: dict[int, np.ndarray]):
        """`integers` are the inputs that are not floats, by position."""
        self._file, self._full, self._integers = file, full, integers
        self._counted_lengths = _counted_lengths(traced)
        self._steering: set[str] = set()
        self._cpu_seconds = summarise(traced).cpu_seconds
        self._mixed_lengths, self._constants = _mixed_lengths(traced), _integer_constants(traced)

    def find(self) -> dict[str, ShrinkableDimension]:
        """Named sizes where they reach every long axis. Otherwise axes, unless a cut would strand integer inputs."""
        sizes = named_sizes(self._file.module)
        named = {name: dial for name, size in sizes.items() if size > 2 and (dial := self._named(name, size))}
        lengths = [length for spec in self._full.inputs for length in spec.shape]
        turned = {place for dial in named.values() for place in self._places(dial)}
        reaches_all = all(place in turned for place, length in enumerate(lengths) if length > _LONG_AXIS)
        can_count = any(np.abs(array).max(initial=0) > 1 for array in self._integers.values())  # No mask or sign can.
        if can_count or (named and reaches_all):
            return {name: self._with_relations(dial, named) for name, dial in named.items()}
        axes = {f"axes of {length}": dial for length in sorted(set(lengths)) if (dial := self._axes(length))}
        found = axes if sum(map(self._reach, axes.values())) > sum(map(self._reach, named.values())) else named
        return {name: self._with_relations(dial, found) for name, dial in found.items()}

    def _places(self, dial: ShrinkableDimension) -> list[int]:
        pairs = zip(self._full.extents(), next(iter(dial.extents.values())), strict=True)
        return [place for place, (large, small) in enumerate(pairs) if large != small]

    def _reach(self, dial: ShrinkableDimension) -> float:
        return math.log(dial.full / min(dial.extents))

    def _axes(self, length: int) -> ShrinkableDimension | None:
        """Axes of equal length shrink together, so whatever relied on their being equal still holds."""
        extents, axes = self._full.extents(), sum(len(spec.shape) for spec in self._full.inputs)

        def arguments(size: int) -> Signature:
            return self._full.with_extents([size if one == length else one for one in extents[:axes]] + extents[axes:])

        return self._dial(None, length, arguments)

    def _named(self, name: str, full: int) -> ShrinkableDimension | None:
        probe = next(size for size in _settings(full) if 2 * size <= full or size == 2)
        try:
            with self._file.at({name: probe}):
                small = self._file.arguments().model_copy(update={"outputs": self._full.outputs})
                if small.inputs == self._full.inputs or small != self._full.with_extents(small.extents()):
                    return None
                if not self._integers_fit(small, name, probe):
                    return None
        except Exception:
            return None
        pairs = list(zip(self._full.extents(), small.extents(), strict=True))

        def arguments(size: int) -> Signature:
            """Tracing `create_inputs` is slow, so other settings are taken to lie on the line through these two."""
            if small.static_inputs != self._full.static_inputs:  # Often a quotient, which lies on no line.
                return self._file.arguments().model_copy(update={"outputs": self._full.outputs})
            extents = [large + Fraction(large - less, full - probe) * (size - full) for large, less in pairs]
            if any(extent != int(extent) or extent < min(1, large) for extent, (large, _) in zip(extents, pairs)):  # noqa: B905
                raise ValueError("the sizes do not divide")
            return self._full.with_extents([int(extent) for extent in extents])

        return self._dial(name, full, arguments)

    def _integers_fit(self, small: Signature, name: str, setting: int) -> bool:
        """Whether lengths and indices shrank along with what they count. One that is written out elsewhere does not."""
        if not self._integers:
            return True
        lengths = zip(self._counted_lengths, _counted_lengths(self._file.trace(small)), strict=False)
        pairs = [pair for pair in lengths if pair[0] != pair[1]]
        drawn = dict(zip(self._integers, self._file.draw(list(self._integers)), strict=True))
        kept = [index for index, array in drawn.items() if np.array_equal(array, self._integers[index])]
        self._steering |= {name} if len(kept) < len(drawn) else set()
        for index, array in drawn.items():
            was, now = int(self._integers[index].max(initial=0)), int(array.max(initial=0))
            if any(less < now and was <= large < 2 * was for large, less in pairs):
                return False
            if index in kept and len(kept) < len(drawn) and now > setting:
                return False
        return True

    def _dial(self, name: str | None, full: int, arguments: Callable[[int], Signature]) -> ShrinkableDimension | None:
        extents, costs, is_batch, deadline = {}, {}, True, time.monotonic() + _SECONDS_PER_DIAL
        halvings = {full >> shift for shift in range(1, 4)}
        for size in _settings(full):
            if time.monotonic() > deadline and size not in halvings and (full % size or size & size - 1):
                continue
            with contextlib.suppress(Exception), self._file.at({name: size} if name else {}):
                signature = arguments(size)
                traced = self._file.trace(signature)
                mixes = _mixed_lengths(traced) != self._mixed_lengths
                # A window or a segment length has no effect on an axis that is not well longer than it.
                fixed = _integer_constants(traced) & self._constants if mixes else set()
                if any(size < 2 * constant and constant < full for constant in fixed):
                    break
                signature = signature.model_copy(update={"outputs": jaxprs.output_specs(traced)})
                if signature == self._full.with_extents(signature.extents()):
                    extents[size], is_batch = signature.extents(), is_batch and not mixes
                    costs[size] = summarise(traced).cpu_seconds / self._cpu_seconds
        steers = name in self._steering
        return (
            ShrinkableDimension(full=full, extents=extents, costs=costs, is_batch=is_batch, steers=steers)
            if extents
            else None
        )

    def _with_relations(
        self, dial: ShrinkableDimension, dimensions: dict[str, ShrinkableDimension]
    ) -> ShrinkableDimension:
        """Were there as many query heads as key heads, a kernel that pairs them wrongly would pass."""
        axes = [(len(spec.shape), axis) for spec in self._full.inputs for axis in range(len(spec.shape))]

        def positions(one: ShrinkableDimension) -> set[tuple[int, int]]:
            return {axes[place] for place in self._places(one) if place < len(axes) and axes[place][0] > 2}

        smaller = (pair for pair in dimensions.items() if pair[1].full < dial.full <= _LONG_AXIS)
        exceeds = [name for name, one in smaller if dial.full % one.full == 0 and positions(one) & positions(dial)]
        return dial.model_copy(update={"exceeds": exceeds})


def _settings(full: int) -> list[int]:
    """Largest first: divisors, sizes that hold two to four blocks, and those again with the same ragged end."""
    factors = [factor for factor in range(2, math.isqrt(full) + 1) if full % factor == 0]
    whole = {count << shift for count in (2, 3) for shift in range(full.bit_length())}
    ragged = {size + full % _LANES for size in whole if size > _LANES} | {size + 1 for size in whole if full % 2}
    sizes = {*factors, *(full // factor for factor in factors), *whole, *ragged}
    return sorted((size for size in sizes if size < full), reverse=True)


def _integer_constants(traced: ClosedJaxpr) -> set[int]:
    """But for the lengths that JAX adds to an index in case it is negative."""
    pairs = itertools.pairwise([None, *jaxprs.all_equations(traced.jaxpr)])
    kept = (one for before, one in pairs if one and not (before and _wraps_index(before, one)))
    operands = (operand for equation in kept for operand in equation.invars)
    values = (np.asarray(operand.val) for operand in operands if isinstance(operand, Literal))
    return {abs(int(value)) for value in values if value.ndim == 0 and value.dtype.kind in "iu"}


def _wraps_index(test: JaxprEqn, shift: JaxprEqn) -> bool:
    if (test.primitive.name, shift.primitive.name) != ("lt", "add"):
        return False
    return isinstance(bound := test.invars[1], Literal) and not np.any(bound.val)


def _mixed_lengths(traced: ClosedJaxpr) -> list[int]:
    """Those of the axes along which the reference sums, counts or scans. The other axes are batches."""
    lengths: list[int] = []
    for equation in jaxprs.all_equations(traced.jaxpr):
        params = equation.params
        shape = params["shape"] if equation.primitive.name == "iota" else ()
        shape = shape or next((getattr(operand.aval, "shape", ()) for operand in equation.invars), ())
        axes = [*params.get("axes", ()), *(params[name] for name in ("axis", "dimension") if name in params)]
        if equation.primitive.name == "dot_general":
            axes += params["dimension_numbers"][0][0]
        lengths += [shape[axis] for axis in axes if isinstance(axis, int) and axis < len(shape)]
    return lengths


def _counted_lengths(traced: ClosedJaxpr) -> list[int]:
    """Those of the axes in which an integer input may be a position. Some exist only inside the reference."""
    lengths = _mixed_lengths(traced)
    for equation in jaxprs.all_equations(traced.jaxpr):
        name, numbers = equation.primitive.name, equation.params.get("dimension_numbers")
        shape = next((getattr(operand.aval, "shape", ()) for operand in equation.invars), ())
        indexed = getattr(numbers, "start_index_map", None) or getattr(numbers, "scatter_dims_to_operand_dims", ())
        is_opaque = name.startswith("dynamic_") or jaxprs.is_kernel(equation)
        lengths += (
            shape if is_opaque else shape[:1] if name == "ragged_dot_general" else [shape[axis] for axis in indexed]
        )
    return lengths
