"""Sorting a jaxpr's equations into those that the grid walk must follow, and stretches that it need only count.

A kernel's body may be visited many thousand times, so this is worked out once for each of its jaxprs.
"""

from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.analysis.scalars import Frame, is_integral_scalar
from maxagent.judge.worker.jaxpr.jaxprs import CALLS, inner_jaxprs, is_reference

COPIES = ("dma_start", "dma_wait")
ACCESSES = ("get", "swap", "addupdate")


@dataclass(frozen=True)
class Stretch:
    """The work of consecutive equations, taken in this order: copies that start, waits for copies, and arithmetic."""

    copies: int = 0
    started_bytes: Any = 0  # A copy whose size is computed has a value per grid step here.
    awaited_bytes: Any = 0
    flops: float = 0
    matrix_flops: float = 0

    @classmethod
    def of_copy(cls, copy: JaxprEqn, size: Any) -> "Stretch":
        """Return the work of a `dma_start` or a `dma_wait` of `size` bytes."""
        return cls(copies=1, started_bytes=size) if copy.primitive.name == "dma_start" else cls(awaited_bytes=size)

    def can_absorb(self, later: "Stretch") -> bool:
        """Whether the two, one after the other, still have the order of one stretch."""
        if later.copies:
            return not self.awaited_bytes and not self.flops
        if later.awaited_bytes:
            return not self.flops
        return True

    def __add__(self, later: "Stretch") -> "Stretch":
        return Stretch(
            self.copies + later.copies,
            self.started_bytes + later.started_bytes,
            self.awaited_bytes + later.awaited_bytes,
            self.flops + later.flops,
            self.matrix_flops + later.matrix_flops,
        )


@dataclass(frozen=True)
class FollowedEquation:
    """An equation whose effect depends on the kernel's scalars, with its position in its jaxpr."""

    index: int
    equation: JaxprEqn


Plan = list[Stretch | FollowedEquation]


def plan_walk(frame: Frame) -> Plan:
    """Plan the walk through the frame's jaxpr. The frame tells which references are buffers of integers."""
    plan: Plan = []
    for index, equation in enumerate(frame.jaxpr.eqns):
        stretch = _as_stretch(equation, frame)
        previous = plan[-1] if plan else None
        if stretch is None:
            plan.append(FollowedEquation(index, equation))
        elif isinstance(previous, Stretch) and previous.can_absorb(stretch):
            plan[-1] = previous + stretch
        else:
            plan.append(stretch)
    return plan


def _as_stretch(equation: JaxprEqn, frame: Frame) -> Stretch | None:
    """Return the equation's work, or None if the equation must be followed."""
    name = equation.primitive.name
    if name in COPIES:
        static_size = work.copied_bytes(equation, lambda _: None)
        if static_size is None or frame.value(work.copy_destination(equation)) is not None:
            return None  # Its size is computed, or it overwrites integers that the walk follows.
        return Stretch.of_copy(equation, static_size)
    if name in ACCESSES:
        buffer = frame.value(equation.invars[0])
        order_matters = buffer is not None and (buffer.is_volatile or name != "get")
        return None if order_matters else Stretch()
    if inner_jaxprs(equation):
        is_pure_call = name in CALLS and not any(map(is_reference, equation.invars))
        return _call_as_stretch(equation) if is_pure_call else None
    if equation.outvars and all(map(is_integral_scalar, equation.outvars)):
        return Stretch()  # Index arithmetic is not counted as work.
    return Stretch(flops=work.flops(equation), matrix_flops=work.matrix_flops(equation))


def _call_as_stretch(call: JaxprEqn) -> Stretch | None:
    body = inner_jaxprs(call)[0]
    frame = Frame(body, (), lambda _: None)
    total = Stretch()
    for equation in body.eqns:
        stretch = _as_stretch(equation, frame)
        if stretch is None:
            return None
        total += Stretch(flops=stretch.flops, matrix_flops=stretch.matrix_flops)
    return total
