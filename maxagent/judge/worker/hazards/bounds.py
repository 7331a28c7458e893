"""Reads and writes out of bounds. Where Pallas runs through XLA, such a slice would be moved back inside."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from maxagent.judge.protocol.advice import advice_on
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis.admission import line_of
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.jaxpr import jax_internals, jaxprs, rewrites, slices
from maxagent.judge.worker.jaxpr.serialisation import KERNEL_FILE

# For each access: the parameter that holds its indices' tree, and the operand at which the tree's leaves start.
_ACCESSES = {
    "get": ("tree", 1),
    "swap": ("tree", 2),
    "addupdate": ("tree", 2),
    "masked_load": ("args_tree", 0),
    "masked_swap": ("args_tree", 0),
    "dma_start": ("tree", 0),
}
_VERBS = {"get": "reads", "masked_load": "reads", "dma_start": "copies"}


def require_constant_slices_fit(program: ProgramSummary) -> None:
    """JAX checks neither a single index nor a slice that starts at zero or before it."""
    for access in jaxprs.all_equations(program.traced.jaxpr):
        if access.primitive.name not in _ACCESSES or "args_tree" in access.params:
            continue
        for indexer in _indexers(_unflattened(access, access.invars)):
            for axis, (part, length) in enumerate(zip(indexer.indices, indexer.shape, strict=True)):
                if (ends := _constant_ends(part, length)) and _are_outside(span := np.array([[axis, *ends, length]])):
                    raise _fault(access, span)


def _constant_ends(part: Any, length: int) -> tuple[int, int] | None:
    """The first and the last element that it takes. A negative index counts from the end."""
    if isinstance(part, pl.Slice) and isinstance(part.start, int) and isinstance(part.size, int):
        return part.start, part.start + (part.size - 1) * part.stride
    if isinstance(part, Literal) and np.ndim(part.val) == 0:
        index = int(part.val) + length if part.val < 0 else int(part.val)
        return index, index
    return None


def require_in_bounds(program: ProgramSummary, inputs: Sequence[Sequence[np.ndarray]]) -> None:
    """Runs a copy of the program that tests each computed index, on each set of `inputs`. The copy is never timed."""
    if any(getattr(call.equation.params.get("grid_mapping"), "num_index_operands", 0) for call in program.kernels):
        for arrays in inputs[1:]:  # The block maps were followed for the first.
            _require_blocks_in_range(program.traced, arrays, inputs[0])
    has_indices = any(map(_has_computed_index, jaxprs.all_equations(program.traced.jaxpr)))
    overhangs = any(_overhangs(call.equation) for call in program.kernels)
    if not has_indices and not overhangs:
        return
    faults: list[Rejected] = []
    guarded = rewrites.expanded(rewrites.as_on_chip(program.traced, None), lambda access: _guarded(access, faults))
    function = rewrites.with_kernels(guarded, lambda kernel: rewrites.with_params(kernel, interpret=True))
    memory = jax_internals.CpuMemory()
    with memory.with_garbage() if overhangs else contextlib.nullcontext():
        compiled = jax.jit(function, compiler_options=slices.QUICK_COMPILE).lower(*inputs[0]).compile()

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = list(map(np.asarray, compiled(*arrays)))
        jax.effects_barrier()
        if faults:
            raise faults[0]
        return outputs

    for arrays in inputs[1:] if has_indices else ():
        run(arrays)
    first = run(inputs[0])
    # The NaN that the timed program finds past the end loses every comparison, and so may go unseen.
    memory.sign = -1
    if overhangs and any(one.tobytes() != other.tobytes() for one, other in zip(first, run(inputs[0]), strict=True)):
        raise Rejected(
            "wrong",
            "its result depends on memory that was never written, such as the part of a block past its array's end",
            rule="bounds",
            advice="Mask the part of the last block that lies past the end, with `jnp.where`.",
        )


def _overhangs(kernel: JaxprEqn) -> bool:
    """Whether some block does not divide its array."""
    return any(
        length % getattr(block, "block_size", 1)
        for mapping in getattr(kernel.params.get("grid_mapping"), "block_mappings", ())
        for length, block in zip(mapping.array_aval.shape, mapping.block_shape, strict=False)
    )


def with_constants_from_the_start(traced: ClosedJaxpr) -> ClosedJaxpr:
    """`ref[-1]` means the last element, so that any negative index that an interpreter then meets is a fault."""

    def expand(access: JaxprEqn) -> list[JaxprEqn]:
        if access.primitive.name not in _ACCESSES:
            return [access]
        indexers = _indexers(_unflattened(access, access.invars))
        wrapped = {
            id(part): Literal(np.int32(part.val + length), part.aval)
            for indexer in indexers
            for part, length in zip(indexer.indices, indexer.shape, strict=True)
            if isinstance(part, Literal) and np.ndim(part.val) == 0 and part.val < 0
        }
        return [access.replace(invars=[wrapped.get(id(operand), operand) for operand in access.invars])]

    return rewrites.expanded(traced, expand)


def _require_blocks_in_range(traced: ClosedJaxpr, arrays: Sequence[np.ndarray], first: Sequence[np.ndarray]) -> None:
    integers = [array if array.dtype.kind in "biu" else None for array in arrays]
    if all(array is None or np.array_equal(array, other) for array, other in zip(integers, first, strict=True)):
        return
    for call in summarise(traced, integers).kernels:
        for use in (*call.inputs, *call.outputs):
            if use.fault:
                raise Rejected("wrong", f"on varied inputs, {use.fault}", rule="bounds", line=line_of(call.equation))


def _unflattened(access: JaxprEqn, operands: Sequence[Any]) -> Any:
    tree, first = _ACCESSES[access.primitive.name]
    return access.params[tree].unflatten(operands[first:])


def _indexers(node: Any) -> Iterator[Any]:
    if hasattr(node, "indices"):
        yield node
    for child in node if isinstance(node, tuple | list) else getattr(node, "transforms", ()):
        yield from _indexers(child)


def _has_computed_index(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _ACCESSES:
        return False
    parts = [part for indexer in _indexers(_unflattened(equation, equation.invars)) for part in indexer.indices]
    leaves = [leaf for part in parts for leaf in ((part.start, part.size) if isinstance(part, pl.Slice) else (part,))]
    return any(isinstance(leaf, Var) for leaf in leaves)


def _guarded(access: JaxprEqn, faults: list[Rejected]) -> list[JaxprEqn]:
    if not _has_computed_index(access):
        return [access]
    operands: list[Any] = list(access.invars)
    computed = [one for one in dict.fromkeys(filter(_is_variable, operands)) if not jaxprs.is_reference(one)]

    def record(spans: np.ndarray) -> None:
        if not faults:
            faults.append(_fault(access, np.asarray(spans)))

    def test(*values: Any) -> None:
        given = dict(zip(computed, values, strict=True))
        tree = _unflattened(access, [given.get(one, one.aval) if _is_variable(one) else one.val for one in operands])
        mask = tree[2 if access.primitive.name == "masked_load" else 3] if "args_tree" in access.params else None
        spans = [span for indexer in _indexers(tree) for span in _spans(indexer, mask)]
        table = jnp.array(spans, jnp.int32).reshape(-1, 4)
        jax.lax.cond(_are_outside(table).any(), lambda: jax.debug.callback(record, table), lambda: None)

    body = jax.make_jaxpr(test)(*(one.aval for one in computed))
    return [rewrites.as_call(access.replace(outvars=[], effects=body.effects), body, computed), access]


def _is_variable(operand: Any) -> bool:
    return isinstance(operand, Var)


def _are_outside(spans: Any) -> Any:
    _, first, last, length = spans.T
    return (first <= last) & ((first < 0) | (last >= length))


def _spans(indexer: Any, mask: Any) -> Iterator[tuple[Any, ...]]:
    """For each axis: its number, the first and the last element that is touched, and its length."""
    sliced = [axis for axis, part in enumerate(indexer.indices) if isinstance(part, pl.Slice)]
    has_arrays = any(np.ndim(part) for part in indexer.indices if not isinstance(part, pl.Slice))
    for axis, (part, length) in enumerate(zip(indexer.indices, indexer.shape, strict=True)):
        if axis not in sliced and not isinstance(part, jax.Array) and not np.ndim(part):
            continue  # A constant is checked before anything runs.
        if mask is None:
            is_slice = axis in sliced
            ends = (
                (part.start, part.start + (part.size - 1) * part.stride) if is_slice else (jnp.min(part), jnp.max(part))
            )
            yield axis, *ends, length
        elif (positions := _positions(part, axis, sliced, has_arrays)) is not None:
            yield axis, jnp.where(mask, positions, length).min(), jnp.where(mask, positions, -1).max(), length


def _positions(part: Any, axis: int, sliced: list[int], has_arrays: bool) -> Any:
    """Laid out as the mask is, or None if slices and index arrays together make that unclear."""
    if has_arrays and sliced:
        return None
    if axis not in sliced:
        return part
    positions = part.start + part.stride * jnp.arange(part.size)
    return positions.reshape(-1, *[1] * (len(sliced) - 1 - sliced.index(axis)))


def _fault(access: JaxprEqn, spans: np.ndarray) -> Rejected:
    axis, first, last, length = spans[_are_outside(spans)][0]
    line, verb = line_of(access), _VERBS.get(access.primitive.name, "writes")
    place = f" ({KERNEL_FILE}, line {line})" if line else ""
    return Rejected(
        "wrong",
        f"it {verb} out of bounds: elements {first} to {last} of axis {axis}, which has {length}{place}",
        rule="bounds",
        line=line or None,
        advice=advice_on("bounds"),
    )
