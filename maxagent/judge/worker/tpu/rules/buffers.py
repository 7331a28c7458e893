"""The buffers that a kernel has in one of the core's memories: blocks, scratch and scoped allocations."""

from dataclasses import dataclass
from typing import Any, Literal

from jax.extend.core import Var

from maxagent.judge.worker.analysis.blocks import block_sizes, packed_bytes
from maxagent.judge.worker.analysis.summary import KernelCall
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.rules import tiling
from maxagent.judge.worker.tpu.rules.dataflow import Body, Value


@dataclass(frozen=True)
class Buffer:
    """`copies` is how many of it the pipeline keeps. Prefetched scalars count as scratch."""

    kind: Literal["block", "scratch", "scoped buffer"]
    shape: tuple[int, ...]
    dtype: Any
    copies: int = 1

    @property
    def tiled_bytes(self) -> int:
        return self.copies * tiling.tiled_bytes(self.shape, self.dtype)

    @property
    def plain_bytes(self) -> int:
        return self.copies * packed_bytes(self.shape, self.dtype)


def buffers_in(space: str, call: KernelCall, body: Body) -> list[Buffer]:
    """Those that exist together, at the point where they are largest."""
    mapping = call.equation.params.get("grid_mapping")
    blocks = dict(enumerate(mapping.block_mappings, mapping.num_index_operands)) if mapping else {}
    buffers = [
        _block(blocks[position], reference, mapping.grid)
        if mapping and position in blocks
        else Buffer("scratch", reference.shape, reference.dtype)
        for position, reference in enumerate(body.arguments)
        if _is_in(space, reference)
    ]
    return buffers + _scoped(space, body)


def _is_in(space: str, value: Value) -> bool:
    return value.is_reference and value.space == space and tiling.is_numeric(value.dtype)


def _block(mapping: Any, reference: Value, grid: tuple[Any, ...]) -> Buffer:
    # An axis that the body does not see is still there in memory, and is padded if it is one of the last two.
    shape = tuple(block_sizes(mapping))
    copies = getattr(mapping.pipeline_mode, "buffer_count", 2) if _moves(mapping, grid) else 1
    return Buffer("block", shape, reference.dtype, copies)


def _moves(mapping: Any, grid: tuple[Any, ...]) -> bool:
    """The compiler holds a block once if its index map reads only grid axes that are known to have one step."""
    index_map = jaxprs.opened(mapping.index_map_jaxpr)
    atoms = [*index_map.outvars, *(atom for equation in jaxprs.live_equations(index_map) for atom in equation.invars)]
    read = {atom for atom in atoms if isinstance(atom, Var)}
    return any(size != 1 and index in read for index, size in zip(index_map.invars, grid, strict=False))


def _scoped(space: str, body: Body) -> list[Buffer]:
    """Scopes are a stack: nested ones add up, and one after another they share. `emit_pipeline` opens one."""
    own, alternatives = [], []
    for operation in body.operations:
        own += _allocated(space, operation.results)  # From `jax.empty_ref`.
        for inner in operation.bodies:
            opened = _allocated(space, inner.arguments)
            alternatives.append(opened + _scoped(space, inner))
    largest = max(alternatives, key=lambda buffers: sum(buffer.tiled_bytes for buffer in buffers), default=[])
    return own + largest


def _allocated(space: str, values: list[Value]) -> list[Buffer]:
    return [Buffer("scoped buffer", value.shape, value.dtype) for value in values if _is_in(space, value)]
