"""What a traced program does: the input of the checks, the score and the time model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from maxagent.judge.worker.analysis import known_values, work
from maxagent.judge.worker.analysis.grid_walk import UNKNOWN_TRIP_COUNT
from maxagent.judge.worker.analysis.kernel_call import KernelCall, analyse_kernel
from maxagent.judge.worker.analysis.known_values import KnownArray, KnownValues
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices

# The rough rates of two CPU cores, in operations per second.
_CPU_MATRIX_FLOPS = 8e10
_CPU_VECTOR_FLOPS = 3e9


@dataclass
class ProgramSummary:
    """A program's kernels, and the operations around them. Only what reaches the outputs is counted."""

    traced: ClosedJaxpr
    as_timed: ClosedJaxpr  # `traced`, without the fallbacks that the known inputs do not take.
    kernels: list[KernelCall] = field(default_factory=list)
    outside: list[tuple[JaxprEqn, int]] = field(default_factory=list)  # What is left to XLA, and how often it runs.
    blind_spots: set[str] = field(default_factory=set)  # What could not be counted, in words for the user.

    @property
    def outside_flops(self) -> float:
        return sum(repeats * work.flops(equation) for equation, repeats in self.outside)

    @property
    def flops(self) -> float:
        return self.outside_flops + sum(call.repeats * float(call.walk.flops.sum()) for call in self.kernels)

    @property
    def matrix_flops(self) -> float:
        inside = sum(call.repeats * float(call.walk.matrix_flops.sum()) for call in self.kernels)
        return inside + sum(repeats * work.matrix_flops(equation) for equation, repeats in self.outside)

    @property
    def cpu_seconds(self) -> float:
        """A rough time for its arithmetic on a CPU, which is never zero. It is only a guide to what is affordable."""
        matrix_flops = self.matrix_flops
        return matrix_flops / _CPU_MATRIX_FLOPS + (self.flops - matrix_flops) / _CPU_VECTOR_FLOPS + 1e-9

    @property
    def grid_steps(self) -> int:
        return sum(call.repeats * call.walk.grid.steps for call in self.kernels)

    @property
    def copies(self) -> float:
        """The number of DMAs that its kernels start themselves."""
        return sum(call.repeats * float(call.walk.copies.sum()) for call in self.kernels)

    def operations(self) -> list[str]:
        """Return the name of every equation's primitive, at any depth."""
        return [equation.primitive.name for equation in jaxprs.all_equations(self.traced.jaxpr)]

    def kernel_shares(self, reference_flops: float) -> dict[str, float]:
        """Return the share of the work that kernels do, for a `compute`-bound and for a `memory`-bound workload.

        Work that is also done outside earns nothing inside, however much a decoy kernel computes or moves.
        """
        if not self.kernels:
            return {"compute": 0.0, "memory": 0.0}
        needed_flops = min(self.flops, reference_flops)
        compute_share = max(0.0, 1 - self.outside_flops / needed_flops) if needed_flops else 1.0
        bytes_inside = sum(call.repeats * _bytes_moved(call.equation) for call in self.kernels)
        bytes_outside = sum(
            repeats * _bytes_moved(equation) for equation, repeats in self.outside if not work.is_free(equation)
        )
        memory_share = bytes_inside / max(bytes_inside + bytes_outside, 1)
        return {"compute": compute_share, "memory": min(compute_share, memory_share)}


def summarise(traced: ClosedJaxpr, inputs: Sequence[KnownArray] = ()) -> ProgramSummary:
    """Summarise a program. `inputs` are the values of its arguments, where they are known."""
    known = known_values.values_in(traced, inputs)
    equations = [_without_fallbacks(equation, known) for equation in traced.jaxpr.eqns]
    summary = ProgramSummary(traced, as_timed=jaxprs.with_equations(traced, equations))
    _add_jaxpr(summary, summary.as_timed, known, repeats=1, returned=traced.jaxpr.outvars)
    return summary


def _without_fallbacks(equation: JaxprEqn, known: KnownValues) -> JaxprEqn:
    """Replace a `cond` whose selector is known by the branch that it takes.

    A branch with a kernel is never dropped, so that every kernel meets the chip's rules.
    """
    if equation.primitive.name != "cond":
        return equation
    selector = equation.invars[0]
    if isinstance(selector, Literal) or selector not in known:
        return equation
    branches = list(equation.params["branches"])
    taken = branches.pop(int(np.clip(known[selector], 0, len(branches) - 1)))
    if any(jaxprs.has_kernel(untaken.jaxpr) for untaken in branches):
        return equation
    return rewrites.as_call(equation, taken, equation.invars[1:])


def _add_jaxpr(summary: ProgramSummary, body: Any, known: KnownValues, repeats: int, returned: Sequence[Any]) -> None:
    """Add a jaxpr that runs `repeats` times. `returned` are its variables that the program returns as they are."""
    for equation in jaxprs.live_equations(jaxprs.opened(body)):
        name = equation.primitive.name
        operands = [_known_value(operand, known) for operand in equation.invars]
        is_returned = [any(output is result for result in returned) for output in equation.outvars]
        if jaxprs.is_kernel(equation):
            call = analyse_kernel(equation, operands, repeats, is_returned)
            summary.kernels.append(call)
            summary.blind_spots |= call.walk.blind_spots
        elif slices.is_per_device(equation):
            _add_shard_map(summary, equation, operands, repeats, is_returned)
        elif name in jaxprs.CALLS:
            inner = next(equation.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in equation.params)
            inner_known = known_values.values_in(inner, operands)
            _add_jaxpr(summary, inner, inner_known, repeats, _returned_outputs(inner, is_returned))
        elif name == "scan":
            inner = equation.params["jaxpr"]
            inner_known = known_values.values_in(inner, jaxprs.split_scan(equation, operands).consts)
            _add_jaxpr(summary, inner, inner_known, repeats * equation.params["length"], returned=())
        elif _is_control_flow(equation):
            if name == "while":
                summary.blind_spots.add(UNKNOWN_TRIP_COUNT)
            for inner in jaxprs.inner_jaxprs(equation):
                _add_jaxpr(summary, inner, known_values.values_in(inner, ()), repeats, returned=())
        else:
            summary.outside.append((equation, repeats))


def _add_shard_map(
    summary: ProgramSummary, shard_map: JaxprEqn, operands: list[KnownArray], repeats: int, is_returned: list[bool]
) -> None:
    """Let the busiest device stand for all, since the others wait for it. A fault on any of them counts."""
    devices = shard_map.params["mesh"].size
    body = jaxprs.inner_jaxprs(shard_map)[0]
    per_device = []
    for known in known_values.values_per_device(shard_map, operands):
        device = ProgramSummary(summary.traced, summary.as_timed)
        _add_jaxpr(device, body, known, repeats * devices, _returned_outputs(body, is_returned))
        per_device.append(device)

    busiest = max(per_device, key=lambda device: device.flops)
    for index, call in enumerate(busiest.kernels):
        faults = [device.kernels[index].fault for device in (busiest, *per_device)]
        summary.kernels.append(replace(call, fault=next(filter(None, faults), None), devices=devices))
    summary.outside += busiest.outside
    summary.blind_spots |= busiest.blind_spots
    if any(map(work.is_remote_copy, jaxprs.all_equations(body))):
        summary.blind_spots.add("a kernel's copies to other devices are counted as local ones")


def _known_value(operand: Any, known: KnownValues) -> KnownArray:
    return np.asarray(operand.val) if isinstance(operand, Literal) else known.get(operand)


def _returned_outputs(body: Any, is_returned: list[bool]) -> list[Any]:
    return [output for output, is_kept in zip(jaxprs.opened(body).outvars, is_returned, strict=True) if is_kept]


def _is_control_flow(equation: JaxprEqn) -> bool:
    """Whether the equation holds jaxprs, other than the scalar function of a scatter or a reduction."""
    return bool(jaxprs.inner_jaxprs(equation)) and not equation.primitive.name.startswith(("scatter", "reduce"))


def _bytes_moved(equation: JaxprEqn) -> int:
    read = equation.outvars if equation.primitive.name in work.SELECTIONS else equation.invars
    return sum(map(jaxprs.byte_count, (*read, *equation.outvars)))
