"""Which sides of its thresholds a kernel's index arithmetic reaches. A select can hide as much as a branch can."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.tracing import jaxprs
from maxagent.judge.tracing.grid_walk import Grid
from maxagent.judge.tracing.scalars import OPERATIONS, Value
from maxagent.judge.tracing.summary import KernelCall

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# These return their first operand, or else something that the small values of a reduced grid may never give.
_PASSING = ("min", "max", "rem")
_QUOTIENTS = ("div", "shift_right_arithmetic", "shift_right_logical")
_MOST_SAMPLED_STEPS = 2**14
# An array of indices is sampled at its corners: whether its odd and its even axes are at their ends.
_CORNERS = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], np.int32)[:, :, None]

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


class _Finder:
    def __init__(self, grid: Grid, lanes: Any) -> None:
        self._grid, self._lanes = grid, lanes
        self.sides: set[Side] = set()

    def follow(self, jaxpr: Jaxpr, arguments: list[Value], place: str) -> list[Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=False))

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
        elif name in ("program_id", "num_programs", "axis_index"):
            yield self._grid.answer(equation, self._lanes)
        elif name == "iota":
            yield _CORNERS[params["dimension"] % 2] * (params["shape"][params["dimension"]] - 1)
        elif any(operand is None for operand in operands):
            return
        elif name in ("broadcast_in_dim", "reshape"):
            yield operands[0]
        elif name in OPERATIONS and all(map(jaxprs.is_whole, equation.invars)):
            result = OPERATIONS[name](*operands)
            if name in (*_COMPARISONS, *_PASSING, *_QUOTIENTS):
                side = result == operands[0] if name in _PASSING else result != 0
                self.sides |= {(place, bool(one)) for one in (np.any(side), np.all(side))}
            yield result
