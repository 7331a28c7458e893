"""Following a kernel's scalar arithmetic over its whole grid at once, to learn which work each step does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.tracing import work
from maxagent.judge.tracing.jaxprs import element_count, inner_jaxprs, opened

# A value per grid step, one value for all steps, or None where it depends on data.
Scalar = Any

# Rough issue rates, used only to share the compiler's count of bundles among the parts of a body.
_MATRIX_FLOPS_PER_BUNDLE = 2**18
_ELEMENTS_PER_BUNDLE = 2**12

_SCALAR_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda left, right: (left - np.fmod(left, right)) // right,
    "rem": np.fmod,
    "neg": np.negative,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "clamp": lambda low, value, high: np.clip(value, low, high),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "convert_element_type": np.asarray,
    "multiple_of": np.asarray,
}


@dataclass
class Totals:
    """Per grid step, except `written_cost`, which counts each instruction of the body once."""

    flops: Scalar = 0.0
    matrix_flops: Scalar = 0.0
    executed_cost: Scalar = 0.0
    written_cost: float = 0.0


class GridWalk:
    """Steps are in the order in which a TPU runs them: the last axis fastest."""

    def __init__(self, grid: Sequence[int]) -> None:
        self.grid = grid
        self.coordinates = [axis.ravel() for axis in np.indices(grid, np.int32)]
        self.totals = Totals()
        self.blind_spots: set[str] = set()

    def run(self, jaxpr: Jaxpr, arguments: Sequence[Scalar], times: Scalar = 1.0, copies: int = 1) -> list[Scalar]:
        """The jaxpr's results. It executes `times` per step, and the compiler emits `copies` of it."""
        known = dict(zip(jaxpr.invars, arguments, strict=False))

        def value_of(variable: Any) -> Scalar:
            if isinstance(variable, Literal):
                return np.asarray(variable.val) if _is_whole_scalar(variable) else None
            return known.get(variable)

        for equation in jaxpr.eqns:
            results = self._apply(equation, [value_of(variable) for variable in equation.invars], times, copies)
            known.update(zip(equation.outvars, results, strict=False))
        return [value_of(variable) for variable in jaxpr.outvars]

    def _apply(self, equation: JaxprEqn, inputs: list[Scalar], times: Scalar, copies: int) -> list[Scalar]:
        name, params = equation.primitive.name, equation.params
        if name == "program_id":
            return [self.coordinates[params["axis"]]]
        if name == "num_programs":
            return [np.asarray(self.grid[params["axis"]])]
        if name == "cond":
            self._branch(params["branches"], inputs[0], inputs[1:], times, copies)
        elif name == "scan":
            length = params["length"]
            unrolled = min(params["unroll"] or length, length)
            # JAX 0.12 describes the operands as a tree of constants, carries and scanned arrays.
            constants = inputs[: params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])]
            self.run(opened(params["jaxpr"]), constants, times * length, copies * unrolled)
        elif name == "while":
            constants = inputs[params["cond_nconsts"] :][: params["body_nconsts"]]
            self.run(opened(params["body_jaxpr"]), constants, times * self._trips(equation, inputs), copies)
        elif inner := inner_jaxprs(equation):
            return self.run(inner[0], inputs, times, copies)
        elif name in _SCALAR_OPERATIONS and _is_whole_scalar(equation.outvars[0]):
            if all(value is not None for value in inputs):
                with np.errstate(all="ignore"):
                    return [np.asarray(_SCALAR_OPERATIONS[name](*inputs), equation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]
        else:
            self._count(equation, times, copies)
        return []

    def _branch(self, branches: Sequence[Any], which: Scalar, inputs: list[Scalar], times: Scalar, copies: int) -> None:
        for index, branch in enumerate(branches):
            # A branch on data is charged as if always taken, so that hiding work behind one gains nothing.
            taken = 1.0 if which is None else np.clip(which, 0, len(branches) - 1) == index
            self.run(opened(branch), inputs, times * taken, copies)

    def _trips(self, loop: JaxprEqn, inputs: list[Scalar]) -> Scalar:
        """Of a `fori_loop` with traced bounds, which is a `while` on `counter < limit`."""
        test, body = opened(loop.params["cond_jaxpr"]), opened(loop.params["body_jaxpr"])
        carried = inputs[loop.params["cond_nconsts"] + loop.params["body_nconsts"] :]
        if [step.primitive.name for step in test.eqns] == ["lt"] and test.eqns[0].invars == test.invars[:2]:
            counter, limit = body.invars[loop.params["body_nconsts"] :][:2]
            counts_by_one = any(
                step.primitive.name == "add"
                and step.outvars[0] is body.outvars[0]
                and step.invars[0] is counter
                and getattr(step.invars[1], "val", None) == 1
                for step in body.eqns
            )
            if counts_by_one and body.outvars[1] is limit and carried[0] is not None and carried[1] is not None:
                return np.maximum(carried[1] - carried[0], 0)
        self.blind_spots.add("a loop whose length depends on data is counted once")
        return 1

    def _count(self, equation: JaxprEqn, times: Scalar, copies: int) -> None:
        if equation.primitive.name == "dma_start":
            self.blind_spots.add("copies that the kernel starts itself are counted as one pass over their arrays")
        matrix_flops = work.matrix_flops(equation)
        elements = max(map(element_count, equation.outvars), default=0)
        cost = matrix_flops / _MATRIX_FLOPS_PER_BUNDLE + max(elements / _ELEMENTS_PER_BUNDLE, 1)
        totals = self.totals
        totals.flops = totals.flops + times * work.flops(equation)
        totals.matrix_flops = totals.matrix_flops + times * matrix_flops
        totals.executed_cost = totals.executed_cost + times * cost
        totals.written_cost += copies * cost


def _is_whole_scalar(variable: Any) -> bool:
    aval = variable.aval
    return getattr(aval, "shape", None) == () and getattr(aval.dtype, "kind", "f") in "biu"
