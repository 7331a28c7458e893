"""What a traced program does: the input of the checks, the score and the time model."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from maxagent.judge.result import Rejected
from maxagent.judge.tracing import jaxprs, work
from maxagent.judge.tracing.blocks import BlockUse, follow_blocks, memory_space
from maxagent.judge.tracing.grid_walk import Grid, GridWalk

MAX_GRID_STEPS = 2**24
# Limits on working out, on this CPU, the scalars that steer a kernel.
MOST_STEERING_BYTES, _MOST_STEERING_FLOPS = 2**24, 1e10

_CPU_MATRIX_FLOPS, _CPU_VECTOR_FLOPS = 8e10, 3e9  # Per second, on two cores.

Known = np.ndarray | None


@dataclass(frozen=True)
class KernelCall:
    """One kernel, which the program runs `repeats` times."""

    equation: JaxprEqn
    repeats: int
    walk: GridWalk
    inputs: list[BlockUse]
    outputs: list[BlockUse]
    buffer_bytes: int
    vmem_limit_bytes: int | None
    has_parallel_axis: bool
    fault: str | None


@dataclass
class Program:
    """Only what reaches the outputs is counted. `outside` are the operations left to XLA, with how often each runs."""

    traced: ClosedJaxpr
    kernels: list[KernelCall] = field(default_factory=list)
    outside: list[tuple[JaxprEqn, int]] = field(default_factory=list)
    blind_spots: set[str] = field(default_factory=set)

    @property
    def outside_flops(self) -> float:
        return sum(repeats * work.flops(equation) for equation, repeats in self.outside)

    @property
    def flops(self) -> float:
        return self.outside_flops + self.total("flops")

    @property
    def cpu_seconds(self) -> float:
        """Of its arithmetic alone, and only as a guide to what is affordable."""
        products = self.total("matrix_flops") + sum(repeats * work.matrix_flops(one) for one, repeats in self.outside)
        return products / _CPU_MATRIX_FLOPS + (self.flops - products) / _CPU_VECTOR_FLOPS + 1e-9

    @property
    def grid_steps(self) -> int:
        return sum(call.repeats * call.walk.grid.steps for call in self.kernels)

    def total(self, counter: str) -> float:
        """One of the walk's counters, over all steps of all kernels."""
        return sum(call.repeats * float(getattr(call.walk, counter).sum()) for call in self.kernels)

    def operations(self) -> list[str]:
        return [equation.primitive.name for equation in jaxprs.all_equations(self.traced.jaxpr)]

    def kernel_shares(self, reference_flops: float) -> dict[str, float]:
        """For a compute-bound and for a memory-bound workload.

        Work that is also done outside earns nothing inside, however much a decoy kernel computes or moves.
        """
        if not self.kernels:
            return {"compute": 0.0, "memory": 0.0}
        needed = min(self.flops, reference_flops)
        share = max(0.0, 1 - self.outside_flops / needed) if needed else 1.0
        inside = sum(call.repeats * _operand_bytes(call.equation) for call in self.kernels)
        moves = (pair for pair in self.outside if not work.is_free(pair[0]))
        outside = sum(repeats * _operand_bytes(equation) for equation, repeats in moves)
        return {"compute": share, "memory": min(share, inside / (inside + outside or 1))}


def summarise(traced: ClosedJaxpr, inputs: Sequence[Known] = ()) -> Program:
    """`inputs` are the values of the program's arguments, where they are known."""
    program = Program(traced)
    _visit(program, traced, inputs, 1, traced.jaxpr.outvars)
    return program


def _visit(program: Program, body: Any, arguments: Sequence[Known], repeats: int, returned: Sequence[Any]) -> None:
    """`returned` are those of the body's variables that the whole program returns as they are."""
    jaxpr = jaxprs.opened(body)
    known = _steering_values(body, arguments) if jaxprs.has_kernel(jaxpr) else {}
    for equation in jaxprs.live_equations(jaxpr):
        name = equation.primitive.name
        operands = [np.asarray(one.val) if isinstance(one, Literal) else known.get(one) for one in equation.invars]
        is_returned = [any(one is result for result in returned) for one in equation.outvars]
        if jaxprs.is_kernel(equation):
            program.kernels.append(_kernel_call(equation, operands, repeats, is_returned))
            program.blind_spots |= program.kernels[-1].walk.blind_spots
        elif name in jaxprs.CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = [one for one, kept in zip(jaxprs.opened(inner).outvars, is_returned, strict=True) if kept]
            _visit(program, inner, operands, repeats, results)
        elif name == "scan":
            fixed = operands[: work.scan_arity(equation)[0]]
            _visit(program, equation.params["jaxpr"], fixed, repeats * equation.params["length"], ())
        elif (bodies := jaxprs.inner_jaxprs(equation)) and not name.startswith(("scatter", "reduce")):
            if name == "while":
                program.blind_spots.add("a loop whose length depends on data is counted once")
            for inner in bodies:
                _visit(program, inner, (), repeats, ())
        else:
            program.outside.append((equation, repeats))


def _steering_values(body: Any, arguments: Sequence[Known]) -> dict[Any, np.ndarray]:
    """The small arrays that reach a kernel, such as group offsets, as far as they follow cheaply from what is known."""
    jaxpr = jaxprs.opened(body)
    given = [*zip(jaxpr.constvars, getattr(body, "consts", ()), strict=False)]
    given += zip(jaxpr.invars, arguments, strict=False)
    known = {variable: value for variable, value in given if value is not None and _is_small(variable)}
    computable, wanted = set(known), []
    for equation in jaxpr.eqns:
        operands = [one for one in equation.invars if not isinstance(one, Literal)]
        if jaxprs.is_kernel(equation) or any(map(jaxprs.has_kernel, jaxprs.inner_jaxprs(equation))):
            wanted += [one for one in operands if one in computable and one not in known and jaxprs.is_whole(one)]
        elif computable.issuperset(operands) and not equation.effects and all(map(_is_small, equation.outvars)):
            computable.update(equation.outvars if work.flops(equation) < _MOST_STEERING_FLOPS else ())
    if wanted:
        sliced = jaxpr.replace(eqns=jaxprs.live_equations(jaxpr, wanted), outvars=wanted, effects=frozenset())

        def compute(values: list[Known]) -> list[Any]:
            avals: list[Any] = [one.aval for one in (*jaxpr.constvars, *jaxpr.invars)]
            filled = [jnp.zeros_like(aval) if one is None else one for aval, one in zip(avals, values, strict=True)]
            closed = ClosedJaxpr(sliced, filled[: len(jaxpr.constvars)])
            return jaxpr_as_fun(closed)(*filled[len(jaxpr.constvars) :])

        with contextlib.suppress(Exception):  # The scalars then stay unknown, and the estimate says so.
            results = jax.jit(compute)([known.get(one) for one in (*jaxpr.constvars, *jaxpr.invars)])
            known.update(zip(wanted, results, strict=True))
    return {variable: np.asarray(value) for variable, value in known.items()}


def _is_small(variable: Any) -> bool:
    return isinstance(getattr(variable.aval, "dtype", None), np.dtype) and (
        jaxprs.byte_count(variable) <= MOST_STEERING_BYTES and not jaxprs.is_reference(variable)
    )


def _operand_bytes(equation: JaxprEqn) -> int:
    return sum(map(jaxprs.byte_count, (*equation.invars, *equation.outvars)))


def _kernel_call(equation: JaxprEqn, operands: list[Known], repeats: int, is_returned: list[bool]) -> KernelCall:
    params, body = equation.params, jaxprs.inner_jaxprs(equation)[0]
    options, mapping = params.get("compiler_params"), params.get("grid_mapping")
    limit = getattr(options, "vmem_limit_bytes", None)
    if mapping is None:  # A kernel over a mesh of cores or blocks, which makes its own copies.
        mesh = params.get("mesh") or params["meshes"][0]
        walk = _walk(body, Grid(tuple(mesh.shape.values()), tuple(mesh.shape)), ())
        if len(jaxprs.inner_jaxprs(equation)) > 1 or "Subcore" in type(mesh).__name__:
            walk.blind_spots.add("work on the sparse cores is not modelled")
        return KernelCall(equation, repeats, walk, [], [], 0, limit, True, None)

    bounds, operands = operands[: mapping.num_dynamic_grid_bounds], operands[mapping.num_dynamic_grid_bounds :]
    dynamic = (1 if bound is None else max(1, int(bound)) for bound in bounds)
    sizes = tuple(int(size) if isinstance(size, int | np.integer) else next(dynamic) for size in mapping.grid)
    grid = Grid(sizes, mapping.grid_names or (), mapping.vmapped_dims)
    pairs = zip(body.invars, operands, strict=False)
    walk = _walk(body, grid, [one if one is not None and one.shape == ref.aval.shape else None for ref, one in pairs])  # type: ignore[attr-defined]
    is_grid_known = all(bound is not None for bound in bounds)
    if not is_grid_known:
        walk.blind_spots.add("a grid axis whose length depends on data is counted as one step")

    blocks = [follow_blocks(one, grid, operands[: mapping.num_index_operands]) for one in mapping.block_mappings]
    inputs, outputs = blocks[: mapping.num_inputs], blocks[mapping.num_inputs :]
    faults = [use.fault for use in blocks]
    for index, use in enumerate(outputs):
        # An output that is aliased, or masked afterwards, may be left unwritten in part.
        if is_grid_known and is_returned[index] and index not in dict(params["input_output_aliases"]).values():
            faults.append(use.gap)
    scratch = [aval for aval in mapping.scratch_avals if memory_space(aval) == "vmem"]
    buffers = sum(use.buffer_bytes for use in blocks) + sum(
        math.prod(one.shape) * one.dtype.itemsize for one in scratch
    )
    is_parallel = "parallel" in str(getattr(options, "dimension_semantics", "")).lower()
    fault = next(filter(None, faults), None)
    return KernelCall(equation, repeats, walk, inputs, outputs, buffers, limit, is_parallel, fault)


def _walk(body: Jaxpr, grid: Grid, contents: Sequence[Known]) -> GridWalk:
    if not 0 < grid.steps <= MAX_GRID_STEPS:
        problem = f"the grid {grid.sizes} has {grid.steps} steps; choose blocks that give 1 to {MAX_GRID_STEPS}"
        raise Rejected("invalid", problem)
    return GridWalk.of(body, grid, contents)
