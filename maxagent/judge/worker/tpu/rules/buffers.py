"""The buffers that a kernel has in one of the core's memories: blocks, scratch and scoped allocations."""

from dataclasses import dataclass
from typing import Any, Literal

from jax.extend.core import Var

from maxagent.judge.cost_model.tpu import tiling
from maxagent.judge.worker.analysis.blocks import block_sizes, packed_bytes
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.arrays import Shape, bits_of, is_numeric
from maxagent.judge.worker.tpu.rules.kernel_body import Body, Value

MemorySpace = Literal["vmem", "smem"]


@dataclass(frozen=True)
class Buffer:
    """An allocation, of which the pipeline keeps `copies`. Prefetched scalars count as scratch."""

    kind: Literal["block", "scratch", "scoped buffer"]
    shape: Shape
    dtype: Any
    copies: int = 1

    @property
    def tiled_bytes(self) -> int:
        return self.copies * tiling.tiled_bytes(self.shape, bits_of(self.dtype))

    @property
    def unpadded_bytes(self) -> int:
        return self.copies * packed_bytes(self.shape, self.dtype)


def buffers_in(space: MemorySpace, call: KernelCall, body: Body) -> list[Buffer]:
    """The buffers that exist together in that memory, at the point where they take the most room."""
    mapping: Any = call.equation.params.get("grid_mapping")
    # The body's arguments are the prefetched scalars, then the blocks, and then the scratch.
    block_mappings = dict(enumerate(mapping.block_mappings, mapping.num_index_operands)) if mapping else {}
    buffers = []
    for position, reference in enumerate(body.arguments):
        if not _is_in(space, reference):
            continue
        if position in block_mappings:
            buffers.append(_block(block_mappings[position], reference, mapping.grid))
        else:
            buffers.append(Buffer("scratch", reference.shape, reference.dtype))
    return buffers + _scoped_buffers(space, body)


def _is_in(space: MemorySpace, value: Value) -> bool:
    return value.is_reference and value.space == space and is_numeric(value.dtype)


def _block(block_mapping: Any, reference: Value, grid: tuple[Any, ...]) -> Buffer:
    # An axis that the body does not see is still there in memory, and is padded if it is one of the last two.
    shape = tuple(block_sizes(block_mapping))
    copies = getattr(block_mapping.pipeline_mode, "buffer_count", 2) if _may_change(block_mapping, grid) else 1
    return Buffer("block", shape, reference.dtype, copies)


def _may_change(block_mapping: Any, grid: tuple[Any, ...]) -> bool:
    """Whether the block's index map reads a grid axis that may have several steps. If not, the block is held once."""
    index_map = jaxprs.opened(block_mapping.index_map_jaxpr)
    operands = [atom for equation in jaxprs.live_equations(index_map) for atom in equation.invars]
    read = {atom for atom in (*index_map.outvars, *operands) if isinstance(atom, Var)}
    return any(steps != 1 and index in read for index, steps in zip(index_map.invars, grid, strict=False))


def _scoped_buffers(space: MemorySpace, body: Body) -> list[Buffer]:
    """Scopes are a stack: nested ones add up, and those that follow each other share. `emit_pipeline` opens one."""
    own, scopes = [], []
    for operation in body.operations:
        own += _allocations(space, operation.results)  # These come from `jax.empty_ref`.
        for inner in operation.bodies:
            scopes.append(_allocations(space, inner.arguments) + _scoped_buffers(space, inner))
    largest_scope = max(scopes, key=lambda buffers: sum(buffer.tiled_bytes for buffer in buffers), default=[])
    return own + largest_scope


def _allocations(space: MemorySpace, values: list[Value]) -> list[Buffer]:
    return [Buffer("scoped buffer", value.shape, value.dtype) for value in values if _is_in(space, value)]
