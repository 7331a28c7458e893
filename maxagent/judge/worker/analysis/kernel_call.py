"""What one call of a Pallas kernel does: the walk over its grid, and the blocks of its operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis.blocks import BlockUse, follow_blocks, memory_space, packed_bytes
from maxagent.judge.worker.analysis.grid import Grid
from maxagent.judge.worker.analysis.grid_walk import GridWalk, walk_grid
from maxagent.judge.worker.analysis.known_values import KnownArray
from maxagent.judge.worker.jaxpr import jaxprs

MAX_GRID_STEPS = 2**24


@dataclass(frozen=True)
class KernelCall:
    """One kernel, which the program runs `repeats` times in all, on `devices` at once."""

    equation: JaxprEqn
    repeats: int
    walk: GridWalk
    inputs: list[BlockUse]
    outputs: list[BlockUse]
    buffer_bytes: int  # The VMEM that its blocks and its scratch take.
    vmem_limit_bytes: int | None  # The limit that it asks for, if it does.
    parallel_steps: int  # Into how many parts its parallel axes split the grid. It is 0 if it has none.
    fault: str | None  # It describes a block that is out of range, or an output that is not wholly written.
    devices: int = 1


def analyse_kernel(equation: JaxprEqn, operands: list[KnownArray], repeats: int, is_returned: list[bool]) -> KernelCall:
    """Analyse a kernel. `is_returned` says, for each output, whether the whole program returns it as it is."""
    mapping = equation.params.get("grid_mapping")
    if mapping is None:
        return _analyse_mesh_kernel(equation, operands, repeats)

    grid_bounds, operands = operands[: mapping.num_dynamic_grid_bounds], operands[mapping.num_dynamic_grid_bounds :]
    grid = _grid_of(mapping, grid_bounds)
    body = jaxprs.inner_jaxprs(equation)[0]
    walk = _walk(body, grid, _whole_contents(body, operands))
    is_grid_known = all(bound is not None for bound in grid_bounds)
    if not is_grid_known:
        walk.blind_spots.add("a grid axis whose length depends on data is counted as one step")

    prefetched = operands[: mapping.num_index_operands]
    blocks = [follow_blocks(block_mapping, grid, prefetched) for block_mapping in mapping.block_mappings]
    inputs, outputs = blocks[: mapping.num_inputs], blocks[mapping.num_inputs :]

    faults = [use.fault for use in blocks]
    if is_grid_known:
        # An output that is aliased, or masked afterwards, may be left unwritten in part.
        aliased = dict(equation.params["input_output_aliases"]).values()
        faults += [use.gap for index, use in enumerate(outputs) if is_returned[index] and index not in aliased]

    scratch = [aval for aval in mapping.scratch_avals if memory_space(aval) == "vmem"]
    scratch_bytes = sum(packed_bytes(aval.shape, aval.dtype) for aval in scratch)
    return KernelCall(
        equation=equation,
        repeats=repeats,
        walk=walk,
        inputs=inputs,
        outputs=outputs,
        buffer_bytes=sum(use.buffer_bytes for use in blocks) + scratch_bytes,
        vmem_limit_bytes=_compiler_option(equation, "vmem_limit_bytes"),
        parallel_steps=_parallel_steps(equation, grid),
        fault=next(filter(None, faults), None),
    )


def _analyse_mesh_kernel(equation: JaxprEqn, operands: list[KnownArray], repeats: int) -> KernelCall:
    """Analyse a kernel over a mesh of cores or thread blocks. It has no block specs, and makes its own copies."""
    mesh = equation.params.get("mesh") or equation.params["meshes"][0]
    bodies = jaxprs.inner_jaxprs(equation)
    # A `core_map` gets references that it closes over, and not arrays.
    contents = _whole_contents(bodies[0], operands) if equation.primitive.name == "mpmd_map" else []
    walk = _walk(bodies[0], Grid(sizes=tuple(mesh.shape.values()), names=tuple(mesh.shape)), contents)
    if len(bodies) > 1 or "Subcore" in type(mesh).__name__:
        walk.blind_spots.add("work on the sparse cores is not modelled")
    return KernelCall(
        equation=equation,
        repeats=repeats,
        walk=walk,
        inputs=[],
        outputs=[],
        buffer_bytes=0,
        vmem_limit_bytes=_compiler_option(equation, "vmem_limit_bytes"),
        parallel_steps=walk.grid.steps,
        fault=None,
    )


def _parallel_steps(kernel: JaxprEqn, grid: Grid) -> int:
    semantics = [str(kind).lower() for kind in _compiler_option(kernel, "dimension_semantics") or ()]
    if not any("parallel" in kind for kind in semantics):
        return 0
    for axis in sorted(grid.hidden_axes):
        semantics.insert(axis, "parallel")
    return math.prod(size for size, kind in zip(grid.sizes, semantics, strict=False) if "parallel" in kind)


def _compiler_option(kernel: JaxprEqn, name: str) -> Any:
    return getattr(kernel.params.get("compiler_params"), name, None)


def _grid_of(mapping: Any, dynamic_bounds: list[KnownArray]) -> Grid:
    """Return a `pallas_call`'s grid. An axis whose length is not known gets one step."""
    dynamic_sizes = (1 if bound is None else max(1, int(bound)) for bound in dynamic_bounds)
    sizes = tuple(int(size) if isinstance(size, int | np.integer) else next(dynamic_sizes) for size in mapping.grid)
    return Grid(sizes, mapping.grid_names or (), mapping.vmapped_dims)


def _whole_contents(body: Jaxpr, operands: list[KnownArray]) -> list[KnownArray]:
    """Return what the body's references hold. That is known only where a block is the whole of a known array."""
    return [
        array if array is not None and array.shape == jaxprs.shape_of(reference) else None
        for reference, array in zip(body.invars, operands, strict=False)
    ]


def _walk(body: Jaxpr, grid: Grid, contents: Sequence[KnownArray]) -> GridWalk:
    if not 0 < grid.steps <= MAX_GRID_STEPS:
        problem = f"the grid {grid.sizes} has {grid.steps} steps; choose blocks that give 1 to {MAX_GRID_STEPS}"
        raise Rejected("invalid", problem)
    return walk_grid(body, grid, contents)
