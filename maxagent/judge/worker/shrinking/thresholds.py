"""Which sides of its thresholds a kernel's index arithmetic reaches. A select can hide as much as a branch can."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.analysis.grid_walk import Grid
from maxagent.judge.worker.analysis.scalars import OPERATIONS, Value
from maxagent.judge.worker.analysis.summary import KernelCall, ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# These return their first operand, or else something that the small values of a reduced grid may never give.
_PASSING = ("min", "max", "rem")
_QUOTIENTS = ("div", "shift_right_arithmetic", "shift_right_logical")
_MOST_SAMPLED_STEPS = 2**14
# An array of indices is sampled at its corners: whether its odd and its even axes are at their ends.
_CORNERS = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], np.int32)[:, :, None]

_MOST_NESTED_LOOPS = 2  # Each multiplies the samples.
_FOLLOWED_IN_FLOATS = ("add", "sub", "mul", "convert_element_type", *_COMPARISONS)

Side = tuple[str, bool]


def sides_reached(call: KernelCall) -> set[Side]:
    """Only of what follows from the grid step and from `iota`; anything read from memory is left out."""
    grid = call.walk.grid
    lanes: Any = slice(None)
    if grid.steps > _MOST_SAMPLED_STEPS:
        lanes = np.r_[0, -1, np.random.default_rng(0).integers(grid.steps, size=_MOST_SAMPLED_STEPS)]
    finder = _Finder(grid, lanes)
    with np.errstate(all="ignore"):
        finder.follow(jaxprs.inner_jaxprs(call.equation)[0], [], "")
        for number, block in enumerate(getattr(call.equation.params.get("grid_mapping"), "block_mappings", ())):
            steps = [coordinate[lanes] for coordinate in grid.coordinates]
            finder.follow(jaxprs.opened(block.index_map_jaxpr), steps, f"map {number}")
    return finder.sides


def sides_reached_outside(program: ProgramSummary) -> set[Side]:
    """In the plain JAX around the kernels. A constant array that is not uniform counts as a threshold too."""
    finder = _Finder(Grid(()), slice(None))
    with np.errstate(all="ignore"):
        finder.follow(program.traced.jaxpr, [], "")
    arrays = (one for one in jaxprs.constants(program.traced) if isinstance(getattr(one, "dtype", None), np.dtype))
    uneven = (number for number, one in enumerate(map(np.asarray, arrays)) if one.size and (one != one.flat[0]).any())
    return finder.sides | {(f"constant {number}", True) for number in uneven}


class _Finder:
    def __init__(self, grid: Grid, lanes: Any) -> None:
        self._grid, self._lanes = grid, lanes
        self._depth = 0
        self.sides: set[Side] = set()

    def follow(self, jaxpr: Jaxpr, arguments: list[Value], place: str, is_open: bool = False) -> list[Value]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars] if is_open else jaxpr.invars, arguments, strict=False))

        def read(variables: list[Any]) -> list[Value]:
            return [np.asarray(one.val) if isinstance(one, Literal) else values.get(one) for one in variables]

        for index, equation in enumerate(jaxpr.eqns):
            results = list(self._apply(equation, read(equation.invars), f"{place}/{index}"))
            values.update(zip(equation.outvars, results, strict=False))
        return read(jaxpr.outvars)

    def _apply(self, equation: JaxprEqn, operands: list[Value], place: str) -> Iterator[Value]:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS:
            yield from self.follow(jaxprs.inner_jaxprs(equation)[0], operands, place)
        elif name == "cond":
            for number, branch in enumerate(jaxprs.inner_jaxprs(equation)):
                self.follow(branch, operands[1:], f"{place}.{number}")
        elif name == "scan":
            fixed, carried = jaxprs.scan_arity(equation)
            self._loop(params["jaxpr"], operands[:fixed], operands[fixed : fixed + carried], params["length"], place)
        elif name == "while":
            start, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            self._loop(params["body_jaxpr"], operands[start:fixed], operands[fixed:], 2, place)
        elif name in ("run_scoped", "run_state"):
            self.follow(jaxprs.inner_jaxprs(equation)[0], operands, place, is_open=True)
        elif name in ("program_id", "num_programs", "axis_index"):
            yield self._grid.answer(equation, self._lanes)
        elif name == "iota":
            yield _CORNERS[params["dimension"] % 2] * (params["shape"][params["dimension"]] - 1)
        elif any(operand is None for operand in operands):
            return
        elif name in ("broadcast_in_dim", "reshape"):
            yield operands[0]
        elif name in OPERATIONS and (name in _FOLLOWED_IN_FLOATS or all(map(jaxprs.is_integral, equation.invars))):
            result = OPERATIONS[name](*operands)
            if name in (*_COMPARISONS, *_PASSING, *_QUOTIENTS):
                side = result == operands[0] if name in _PASSING else result != 0
                self.sides |= {(place, bool(one)) for one in (np.any(side), np.all(side))}
            yield result

    def _loop(self, body: Any, fixed: list[Value], carried: list[Value], length: int, place: str) -> None:
        """Counters are sampled at the first two and the last two turns, along an axis of their own."""
        jaxpr, counters = jaxprs.opened(body), []
        turns = np.clip([0, 1, length - 2, length - 1], 0, max(length - 1, 0)).reshape(-1, *[1] * (2 + self._depth))
        for first, before, after in zip(carried, jaxpr.invars[len(fixed) :], jaxpr.outvars, strict=False):
            sums = (one.invars for one in jaxpr.eqns if one.primitive.name == "add" and one.outvars[0] is after)
            steps = [step.val for start, step in sums if start is before and isinstance(step, Literal)]
            is_counter = steps and first is not None and self._depth < _MOST_NESTED_LOOPS
            counters.append(first + turns * steps[0] if is_counter else None)
        self._depth += 1
        self.follow(jaxpr, [*fixed, *counters], place)
        self._depth -= 1
