"""What a traced program does: the input of the checks, the score and the time model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis import known_values, work
from maxagent.judge.worker.analysis.blocks import BlockUse, follow_blocks, memory_space, packed_bytes
from maxagent.judge.worker.analysis.grid_walk import Grid, GridWalk
from maxagent.judge.worker.analysis.known_values import KnownArray, KnownValues
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices

MAX_GRID_STEPS = 2**24

_CPU_MATRIX_FLOPS, _CPU_VECTOR_FLOPS = 8e10, 3e9  # Per second, on two cores.


@dataclass(frozen=True)
class KernelCall:
    """One kernel, which the program runs `repeats` times in all, on `devices` at once."""

    equation: JaxprEqn
    repeats: int
    walk: GridWalk
    inputs: list[BlockUse]
    outputs: list[BlockUse]
    buffer_bytes: int
    vmem_limit_bytes: int | None
    has_parallel_axis: bool
    fault: str | None
    devices: int = 1


@dataclass
class ProgramSummary:
    """Only what reaches the outputs is counted. `outside` are the operations left to XLA, with how often each runs.

    `as_timed` is `traced` without the fallbacks that the known inputs do not take.
    """

    traced: ClosedJaxpr
    as_timed: ClosedJaxpr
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


def summarise(traced: ClosedJaxpr, inputs: Sequence[KnownArray] = ()) -> ProgramSummary:
    """`inputs` are the values of the program's arguments, where they are known."""
    known = known_values.values_in(traced, inputs)
    equations = [_without_fallbacks(equation, known) for equation in traced.jaxpr.eqns]
    program = ProgramSummary(traced, jaxprs.with_equations(traced, equations))
    _visit(program, program.as_timed, known, 1, traced.jaxpr.outvars)
    return program


def _without_fallbacks(equation: JaxprEqn, known: KnownValues) -> JaxprEqn:
    """A branch with a kernel is always kept, so that every kernel meets the chip's rules."""
    if equation.primitive.name != "cond" or isinstance(equation.invars[0], Literal) or equation.invars[0] not in known:
        return equation
    others = list(equation.params["branches"])
    taken = others.pop(int(np.clip(known[equation.invars[0]], 0, len(others) - 1)))
    if any(jaxprs.has_kernel(branch.jaxpr) for branch in others):
        return equation
    return rewrites.as_call(equation, taken, equation.invars[1:])


def _visit(program: ProgramSummary, body: Any, known: KnownValues, repeats: int, returned: Sequence[Any]) -> None:
    """`returned` are those of the body's variables that the whole program returns as they are."""
    for equation in jaxprs.live_equations(jaxprs.opened(body)):
        name = equation.primitive.name
        operands = [np.asarray(one.val) if isinstance(one, Literal) else known.get(one) for one in equation.invars]
        is_returned = [any(one is result for result in returned) for one in equation.outvars]
        if jaxprs.is_kernel(equation):
            program.kernels.append(_kernel_call(equation, operands, repeats, is_returned))
            program.blind_spots |= program.kernels[-1].walk.blind_spots
        elif name in jaxprs.CALLS or slices.is_per_device(equation):
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = [one for one, kept in zip(jaxprs.opened(inner).outvars, is_returned, strict=True) if kept]
            if slices.is_per_device(equation):
                _visit_slice(program, equation, operands, repeats, results)
            else:
                _visit(program, inner, known_values.values_in(inner, operands), repeats, results)
        elif name == "scan":
            fixed = known_values.values_in(equation.params["jaxpr"], operands[: jaxprs.scan_arity(equation)[0]])
            _visit(program, equation.params["jaxpr"], fixed, repeats * equation.params["length"], ())
        elif (bodies := jaxprs.inner_jaxprs(equation)) and not name.startswith(("scatter", "reduce")):
            if name == "while":
                program.blind_spots.add("a loop whose length depends on data is counted once")
            for inner in bodies:
                _visit(program, inner, known_values.values_in(inner, ()), repeats, ())
        else:
            program.outside.append((equation, repeats))


def _visit_slice(
    program: ProgramSummary, equation: JaxprEqn, operands: list[KnownArray], repeats: int, returned: list[Any]
) -> None:
    """The busiest device stands for all, since the others wait for it. A fault on any of them counts."""
    devices, body, parts = equation.params["mesh"].size, jaxprs.inner_jaxprs(equation)[0], []
    for known in known_values.values_per_device(equation, operands):
        parts.append(ProgramSummary(program.traced, program.as_timed))
        _visit(parts[-1], body, known, repeats * devices, returned)
    busiest = max(parts, key=lambda part: part.flops)
    for calls in zip(busiest.kernels, *(part.kernels for part in parts), strict=True):
        fault = next((call.fault for call in calls if call.fault), None)
        program.kernels.append(replace(calls[0], fault=fault, devices=devices))
    program.outside += busiest.outside
    program.blind_spots |= busiest.blind_spots
    if any(map(work.is_remote_copy, jaxprs.all_equations(body))):
        program.blind_spots.add("a kernel's copies to other devices are counted as local ones")


def _operand_bytes(equation: JaxprEqn) -> int:
    read = equation.outvars if equation.primitive.name in work.SELECTIONS else equation.invars
    return sum(map(jaxprs.byte_count, (*read, *equation.outvars)))


def _kernel_call(equation: JaxprEqn, operands: list[KnownArray], repeats: int, is_returned: list[bool]) -> KernelCall:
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
    buffers = sum(use.buffer_bytes for use in blocks) + sum(packed_bytes(aval.shape, aval.dtype) for aval in scratch)
    is_parallel = "parallel" in str(getattr(options, "dimension_semantics", "")).lower()
    fault = next(filter(None, faults), None)
    return KernelCall(equation, repeats, walk, inputs, outputs, buffers, limit, is_parallel, fault)


def _walk(body: Jaxpr, grid: Grid, contents: Sequence[KnownArray]) -> GridWalk:
    if not 0 < grid.steps <= MAX_GRID_STEPS:
        problem = f"the grid {grid.sizes} has {grid.steps} steps; choose blocks that give 1 to {MAX_GRID_STEPS}"
        raise Rejected("invalid", problem)
    return GridWalk.of(body, grid, contents)
