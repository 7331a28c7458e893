"""From a jaxpr to a `Program`."""

import math
from collections.abc import Iterator

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from maxagent.judge.program import KernelCall, Program, StepGroup
from maxagent.judge.result import Rejected
from maxagent.judge.tracing import work
from maxagent.judge.tracing.blocks import follow_blocks, memory_space
from maxagent.judge.tracing.grid_walk import GridWalk
from maxagent.judge.tracing.jaxprs import all_equations, byte_count, inner_jaxprs, is_kernel, live_equations

MAX_GRID_STEPS = 2**24


def live_operations(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Kernels and plain operations whose results reach the output, with how often each runs."""
    for equation in live_equations(jaxpr):
        inner = [] if is_kernel(equation) or "scatter" in equation.primitive.name else inner_jaxprs(equation)
        if not inner:
            yield equation, repeats
        for body in inner:
            yield from live_operations(body, repeats * equation.params.get("length", 1))


def summarise(traced: ClosedJaxpr) -> Program:
    operations = list(live_operations(traced.jaxpr))
    outside = [(equation, repeats) for equation, repeats in operations if not is_kernel(equation)]
    kernels = [equation for equation, _ in operations if is_kernel(equation)]
    return Program(
        kernels=[_kernel_call(one, kernels.index(one), repeats) for one, repeats in operations if is_kernel(one)],
        outside_flops=sum(repeats * work.flops(equation) for equation, repeats in outside),
        outside_matrix_flops=sum(repeats * work.matrix_flops(equation) for equation, repeats in outside),
        outside_bytes=sum(
            repeats * _operand_bytes(equation)
            for equation, repeats in outside
            if equation.primitive.name not in work.VIEWS
        ),
        operations=[equation.primitive.name for equation in all_equations(traced.jaxpr)],
    )


def _operand_bytes(equation: JaxprEqn) -> int:
    return sum(map(byte_count, (*equation.invars, *equation.outvars)))


def _kernel_call(equation: JaxprEqn, identity: int, repeats: int) -> KernelCall:
    mapping, options = equation.params["grid_mapping"], equation.params["compiler_params"]
    grid = tuple(size if isinstance(size, int) else 1 for size in mapping.grid)
    steps = math.prod(grid)
    if not 0 < steps <= MAX_GRID_STEPS:
        raise Rejected("invalid", f"the grid {grid} has {steps} steps; choose blocks that give 1 to {MAX_GRID_STEPS}")

    walk = GridWalk(grid)
    walk.run(equation.params["jaxpr"], [])
    if grid != tuple(mapping.grid):
        walk.blind_spots.add("a grid axis whose length depends on data is counted as one step")
    blocks = [follow_blocks(block_mapping, walk) for block_mapping in mapping.block_mappings]
    inputs, outputs = blocks[: mapping.num_inputs], blocks[mapping.num_inputs :]
    fetched = sum((use.changes * use.block_bytes for use in inputs), np.zeros(steps, np.int64))
    body_runs = np.broadcast_to(walk.totals.executed_cost / (walk.totals.written_cost or 1), steps)
    # As complex numbers, the pairs are grouped many times faster than as rows.
    groups, counts = np.unique(body_runs.round(3) + 1j * fetched, return_counts=True)
    scratch = [aval for aval in mapping.scratch_avals if memory_space(aval) == "vmem"]
    return KernelCall(
        identity=identity,
        repeats=repeats,
        grid=grid,
        step_groups=[
            StepGroup(count=count, body_runs=group.real, fetched_bytes=int(group.imag))
            for group, count in zip(groups.tolist(), counts.tolist(), strict=True)
        ],
        written_bytes=sum(int(use.changes.sum()) * use.block_bytes for use in outputs),
        unhidden_bytes=sum(use.block_bytes for use in blocks if use.buffer_bytes),
        buffer_bytes=sum(use.buffer_bytes for use in blocks)
        + sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in scratch),
        vmem_limit_bytes=getattr(options, "vmem_limit_bytes", None),
        has_parallel_axis="parallel" in str(getattr(options, "dimension_semantics", "")).lower(),
        flops=float(np.broadcast_to(walk.totals.flops, steps).sum()),
        matrix_flops=float(np.broadcast_to(walk.totals.matrix_flops, steps).sum()),
        operand_bytes=_operand_bytes(equation),
        tiling=[use.tiling for use in blocks],
        fault=next((use.fault for use in blocks if use.fault), None),
        blind_spots=sorted(walk.blind_spots),
    )
