"""Which sides of its thresholds a kernel's index arithmetic reaches. A select can hide as much as a branch can.

A threshold is a comparison, or an operation such as `min` or `div` that does something else from some value on. The
arithmetic is evaluated on samples: of the grid's steps, of each loop's iterations, and of each `iota`'s elements. Each
kind of sample has its own axis in the arrays, so that broadcasting gives every combination.
"""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.analysis.grid import ALL_STEPS, GRID_QUERIES, Grid
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.analysis.scalars import OPERATIONS, Value, any_unknown
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# These return their first operand, or else something that the small values of a reduced grid may never give.
_LIMITERS = ("min", "max", "rem")
# These return zero for small values.
_QUOTIENTS = ("div", "shift_right_arithmetic", "shift_right_logical")
_FOLLOWED_IN_FLOATS = ("add", "sub", "mul", "convert_element_type", *_COMPARISONS)

_MAX_SAMPLED_STEPS = 2**14
_MAX_NESTED_LOOPS = 2  # Each multiplies the number of samples.
# An `iota` is sampled at four corners. The first row says at which of them its even axes are at their ends, and the
# second says the same for its odd axes.
_CORNERS = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], np.int32)[:, :, None]
_SAMPLE_AXES = 2  # One for the corners, and one for the grid's steps. Each enclosing loop adds another.


class Side(NamedTuple):
    """One of the two outcomes of the threshold at `place`."""

    place: str
    outcome: bool


def sides_reached(call: KernelCall) -> set[Side]:
    """Return the sides that a kernel and its index maps reach. Whatever is read from memory is left out."""
    grid = call.walk.grid
    steps = _sampled_steps(grid)
    sampler = _Sampler(grid, steps)
    with np.errstate(all="ignore"):
        sampler.evaluate(jaxprs.inner_jaxprs(call.equation)[0], [], "")
        for number, mapping in enumerate(jaxprs.block_mappings(call.equation)):
            indices = [coordinate[steps] for coordinate in grid.coordinates]
            sampler.evaluate(jaxprs.opened(mapping.index_map_jaxpr), indices, f"map {number}")
    return sampler.sides


def sides_reached_outside(program: ProgramSummary) -> set[Side]:
    """Return the sides that the plain JAX around the kernels reaches."""
    sampler = _Sampler(Grid(()), ALL_STEPS)
    with np.errstate(all="ignore"):
        sampler.evaluate(program.traced.jaxpr, [], "")

    # A constant array that is not uniform may be a mask that was computed while tracing, so it counts as one too.
    constants = jaxprs.constants(program.traced)
    arrays = [np.asarray(value) for value in constants if isinstance(getattr(value, "dtype", None), np.dtype)]
    for number, array in enumerate(arrays):
        if array.size and (array != array.flat[0]).any():
            sampler.sides.add(Side(f"constant {number}", True))
    return sampler.sides


def _sampled_steps(grid: Grid) -> slice | np.ndarray:
    """Return all steps, or for a huge grid its first, its last and a fixed random choice."""
    if grid.steps <= _MAX_SAMPLED_STEPS:
        return ALL_STEPS
    return np.r_[0, -1, np.random.default_rng(0).integers(grid.steps, size=_MAX_SAMPLED_STEPS)]


class _Sampler:
    """Evaluates index arithmetic on samples, and collects in `sides` what its thresholds give."""

    def __init__(self, grid: Grid, steps: slice | np.ndarray) -> None:
        self.sides: set[Side] = set()
        self._grid = grid
        self._steps = steps
        self._loop_depth = 0

    def evaluate(self, jaxpr: Jaxpr, arguments: list[Value], place: str, *, with_consts: bool = False) -> list[Value]:
        """Return the jaxpr's results. If `with_consts`, the arguments begin with values for its `constvars`."""
        parameters = [*jaxpr.constvars, *jaxpr.invars] if with_consts else jaxpr.invars
        values = dict(zip(parameters, arguments, strict=False))

        def read(variable: Any) -> Value:
            return np.asarray(variable.val) if isinstance(variable, Literal) else values.get(variable)

        for index, equation in enumerate(jaxpr.eqns):
            operands = list(map(read, equation.invars))
            results = self._apply(equation, operands, f"{place}/{index}")
            values.update(zip(equation.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: JaxprEqn, operands: list[Value], place: str) -> list[Value]:
        """Return an equation's results, or an empty list if they are unknown, as those of control flow are."""
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS:
            return self.evaluate(jaxprs.inner_jaxprs(equation)[0], operands, place)
        if name == "cond":
            for number, branch in enumerate(jaxprs.inner_jaxprs(equation)):
                self.evaluate(branch, operands[1:], f"{place}.{number}")
        elif name == "scan":
            scan = jaxprs.split_scan(equation, operands)
            self._loop(jaxprs.opened(params["jaxpr"]), scan.consts, scan.carry, params["length"], place)
        elif name == "while":  # Its length is not known, so only its first two iterations are sampled.
            loop = jaxprs.split_while(equation, operands)
            self._loop(jaxprs.opened(params["body_jaxpr"]), loop.body_consts, loop.carry, 2, place)
        elif name in ("run_scoped", "run_state"):
            self.evaluate(jaxprs.inner_jaxprs(equation)[0], operands, place, with_consts=True)
        else:
            return [self._compute(equation, operands, place)]
        return []

    def _compute(self, equation: JaxprEqn, operands: list[Value], place: str) -> Value:
        name, params = equation.primitive.name, equation.params
        if name in GRID_QUERIES:
            return self._grid.answer(equation, self._steps)
        if name == "iota":
            axis = params["dimension"]
            return _CORNERS[axis % 2] * (params["shape"][axis] - 1)
        if any_unknown(operands):
            return None
        if name in ("broadcast_in_dim", "reshape"):
            return operands[0]
        is_followed = name in _FOLLOWED_IN_FLOATS or all(map(jaxprs.is_integral, equation.invars))
        if name not in OPERATIONS or not is_followed:
            return None
        result = OPERATIONS[name](*operands)
        if name in _LIMITERS:
            self._record(place, result == operands[0])
        elif name in (*_COMPARISONS, *_QUOTIENTS):
            self._record(place, result != 0)
        return result

    def _record(self, place: str, outcomes: np.ndarray) -> None:
        if np.any(outcomes):
            self.sides.add(Side(place, True))
        if not np.all(outcomes):
            self.sides.add(Side(place, False))

    def _loop(self, body: Jaxpr, consts: list[Value], initial: list[Value], length: int, place: str) -> None:
        """Evaluate a loop's body with its counters at the first two and the last two iterations."""
        iterations = np.clip([0, 1, length - 2, length - 1], 0, max(length - 1, 0))
        iterations = iterations.reshape((-1,) + (1,) * (_SAMPLE_AXES + self._loop_depth))
        carry = []
        for start, before, after in zip(initial, body.invars[len(consts) :], body.outvars, strict=False):
            increment = _constant_increment(body, before, after)
            is_sampled = increment is not None and start is not None and self._loop_depth < _MAX_NESTED_LOOPS
            carry.append(start + iterations * increment if is_sampled else None)
        self._loop_depth += 1
        self.evaluate(body, [*consts, *carry], place)
        self._loop_depth -= 1


def _constant_increment(body: Jaxpr, before: Any, after: Any) -> Any:
    """Return the literal that a loop's body adds to `before` to give `after`, or None if that is no counter."""
    for equation in body.eqns:
        if equation.primitive.name == "add" and equation.outvars[0] is after:
            counter, increment = equation.invars
            if counter is before and isinstance(increment, Literal):
                return increment.val
    return None
