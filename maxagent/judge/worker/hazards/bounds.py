"""Reads and writes out of bounds. Where Pallas runs through XLA, such a slice would silently be moved back inside."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from maxagent.judge.protocol.advice import advice_on
from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis.admission import line_of
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.hazards import accesses
from maxagent.judge.worker.jaxpr import jax_internals, jaxprs, rewrites
from maxagent.judge.worker.jaxpr.errors import line_suffix

Arrays = Sequence[np.ndarray]


class _Span(NamedTuple):
    """The first and the last element that an access touches along one axis. A field is a number or an array."""

    axis: Any
    first: Any
    last: Any
    length: Any

    def is_outside(self) -> Any:
        is_not_empty = self.first <= self.last
        return is_not_empty & ((self.first < 0) | (self.last >= self.length))


# Constant indices


def require_constant_slices_fit(program: ProgramSummary) -> None:
    """Reject a constant index out of bounds. JAX checks neither a single index nor a slice from zero or before it."""
    for access in jaxprs.all_equations(program.traced.jaxpr):
        if accesses.is_access(access) and not accesses.can_be_masked(access):
            for span in _constant_spans(access):
                if span.is_outside():
                    raise _out_of_bounds(access, span)


def _constant_spans(access: JaxprEqn) -> Iterator[_Span]:
    for indexer in accesses.indexers(access):
        for axis, (index, length) in enumerate(zip(indexer.indices, indexer.shape, strict=True)):
            if isinstance(index, pl.Slice) and isinstance(index.start, int) and isinstance(index.size, int):
                yield _span_of_slice(axis, index, length)
            elif accesses.is_constant_scalar(index):
                position = int(index.val) + length if index.val < 0 else int(index.val)
                yield _Span(axis, position, position, length)


def _span_of_slice(axis: int, index: Any, length: int) -> _Span:
    return _Span(axis, index.start, index.start + (index.size - 1) * index.stride, length)


def with_constants_from_the_start(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Rewrite `ref[-1]` to count from the start, so that any negative index that an interpreter meets is a fault."""

    def expand(access: JaxprEqn) -> list[JaxprEqn]:
        if not accesses.is_access(access):
            return [access]
        replacements = {}  # By id, since literals cannot be hashed.
        for indexer in accesses.indexers(access):
            for index, length in zip(indexer.indices, indexer.shape, strict=True):
                if accesses.is_constant_scalar(index) and index.val < 0:
                    replacements[id(index)] = Literal(np.int32(index.val + length), index.aval)
        return [access.replace(invars=[replacements.get(id(operand), operand) for operand in access.invars])]

    return rewrites.expanded(traced, expand)


# Computed indices


def require_in_bounds(program: ProgramSummary, inputs: Sequence[Arrays]) -> None:
    """Run a copy of the program that tests each computed index, on each set of `inputs`. The copy is never timed."""
    first_inputs, *other_inputs = inputs
    if any(map(_has_prefetched_scalars, program.kernels)):
        for arrays in other_inputs:  # The block maps were already followed for the first set.
            if _integers_differ(arrays, first_inputs):
                _require_blocks_in_range(program.traced, arrays)

    has_computed_indices = any(map(accesses.has_computed_index, jaxprs.all_equations(program.traced.jaxpr)))
    has_ragged_blocks = any(map(_has_ragged_blocks, program.kernels))
    if not has_computed_indices and not has_ragged_blocks:
        return
    guarded = _GuardedProgram(program.traced, first_inputs, with_garbage=has_ragged_blocks)
    if has_computed_indices:
        for arrays in other_inputs:
            guarded.run(arrays)
    outputs = guarded.run(first_inputs)
    if has_ragged_blocks:
        # The NaN that the timed program finds past the end loses every comparison, and so may go unseen.
        guarded.memory.sign = -1
        _require_same_outputs(outputs, guarded.run(first_inputs))


def _has_prefetched_scalars(call: KernelCall) -> bool:
    return getattr(call.equation.params.get("grid_mapping"), "num_index_operands", 0) > 0


def _has_ragged_blocks(call: KernelCall) -> bool:
    """Whether some block does not divide its array, so that the last one reaches past the end."""
    return any(
        length % getattr(block, "block_size", 1)
        for mapping in jaxprs.block_mappings(call.equation)
        for length, block in zip(mapping.array_aval.shape, mapping.block_shape, strict=False)
    )


def _integers_differ(arrays: Arrays, others: Arrays) -> bool:
    pairs = zip(arrays, others, strict=True)
    return any(array.dtype.kind in "biu" and not np.array_equal(array, other) for array, other in pairs)


def _require_blocks_in_range(traced: ClosedJaxpr, arrays: Arrays) -> None:
    integers = [array if array.dtype.kind in "biu" else None for array in arrays]
    for call in summarise(traced, integers).kernels:
        for use in (*call.inputs, *call.outputs):
            if use.fault:
                raise Rejected("wrong", f"on varied inputs, {use.fault}", rule="bounds", line=line_of(call.equation))


def _require_same_outputs(outputs: Arrays, with_other_garbage: Arrays) -> None:
    if any(output.tobytes() != other.tobytes() for output, other in zip(outputs, with_other_garbage, strict=True)):
        raise Rejected(
            "wrong",
            "its result depends on memory that was never written, such as the part of a block past its array's end",
            rule="bounds",
            advice="Mask the part of the last block that lies past the end, with `jnp.where`.",
        )


class _GuardedProgram:
    """A program, compiled for the CPU with a test before each access that has a computed index."""

    def __init__(self, traced: ClosedJaxpr, example_inputs: Arrays, *, with_garbage: bool) -> None:
        self.memory = jax_internals.CpuMemory()
        self._first_fault: Rejected | None = None
        guarded = rewrites.expanded(rewrites.as_on_chip(traced, None), self._with_guard)
        function = rewrites.with_kernels(guarded, lambda kernel: rewrites.with_params(kernel, interpret=True))
        with self.memory.with_garbage() if with_garbage else contextlib.nullcontext():
            self._compiled = jax.jit(function, compiler_options=QUICK_COMPILE).lower(*example_inputs).compile()

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Return the outputs, or raise `Rejected` for the first access out of bounds."""
        outputs = list(map(np.asarray, self._compiled(*inputs)))
        jax.effects_barrier()
        if self._first_fault:
            raise self._first_fault
        return outputs

    def _with_guard(self, access: JaxprEqn) -> list[JaxprEqn]:
        if not accesses.has_computed_index(access):
            return [access]
        variables = dict.fromkeys(operand for operand in access.invars if isinstance(operand, Var))
        computed = [variable for variable in variables if not jaxprs.is_reference(variable)]

        def report(table: np.ndarray) -> None:
            spans = (_Span(*row) for row in np.asarray(table))
            if self._first_fault is None:
                self._first_fault = _out_of_bounds(access, next(span for span in spans if span.is_outside()))

        def guard(*values: Any) -> None:
            # A reference is not passed to the guard. Its type stands in for it, since only its shape is needed.
            known = dict(zip(computed, values, strict=True))
            operands = [
                operand.val if isinstance(operand, Literal) else known.get(operand, operand.aval)
                for operand in access.invars
            ]
            mask = accesses.mask_of(access, operands)
            spans = [span for indexer in accesses.indexers(access, operands) for span in _traced_spans(indexer, mask)]
            table = jnp.array([tuple(span) for span in spans], jnp.int32).reshape(-1, len(_Span._fields))
            is_any_outside = _Span(*table.T).is_outside().any()
            jax.lax.cond(is_any_outside, lambda: jax.debug.callback(report, table), lambda: None)

        body = jax.make_jaxpr(guard)(*(variable.aval for variable in computed))
        return [rewrites.as_call(access.replace(outvars=[], effects=body.effects), body, computed), access]


def _traced_spans(indexer: Any, mask: Any) -> Iterator[_Span]:
    """Yield the span along each axis, as JAX values. What the mask hides is not touched."""
    for axis, (index, length) in enumerate(zip(indexer.indices, indexer.shape, strict=True)):
        is_slice = isinstance(index, pl.Slice)
        if not is_slice and not isinstance(index, jax.Array) and np.ndim(index) == 0:
            continue  # A constant is checked before anything runs.
        if mask is None:
            yield (
                _span_of_slice(axis, index, length) if is_slice else _Span(axis, jnp.min(index), jnp.max(index), length)
            )
        elif (positions := _positions_under_mask(indexer, axis)) is not None:
            yield _Span(axis, jnp.where(mask, positions, length).min(), jnp.where(mask, positions, -1).max(), length)


def _positions_under_mask(indexer: Any, axis: int) -> Any:
    """Return the positions along an axis, laid out as the mask is, or None if that layout is unclear."""
    sliced_axes = [number for number, index in enumerate(indexer.indices) if isinstance(index, pl.Slice)]
    has_index_arrays = any(np.ndim(index) for index in indexer.indices if not isinstance(index, pl.Slice))
    if has_index_arrays and sliced_axes:
        return None
    index = indexer.indices[axis]
    if axis not in sliced_axes:
        return index
    later_axes = len(sliced_axes) - 1 - sliced_axes.index(axis)
    positions = index.start + index.stride * jnp.arange(index.size)
    return positions.reshape((-1,) + (1,) * later_axes)


def _out_of_bounds(access: JaxprEqn, span: _Span) -> Rejected:
    line = line_of(access)
    return Rejected(
        "wrong",
        f"it {accesses.verb_for(access)} out of bounds: "
        f"elements {span.first} to {span.last} of axis {span.axis}, which has {span.length}{line_suffix(line)}",
        rule="bounds",
        line=line or None,
        advice=advice_on("bounds"),
    )
