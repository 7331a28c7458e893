"""The scalars that a kernel's loop carries, at each of its turns. With them, all turns can be walked at once."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.analysis.scalars import BranchingFrame, Deferred, Value, constant, is_whole_scalar
from maxagent.judge.worker.jaxpr.jaxprs import CALLS, inner_jaxprs, live_equations


class PartlyKnown(Exception):
    """A carried value is known at some turns only, which lanes cannot express."""


class Carry:
    """Only what is asked for is computed: a pipeline carries many counters, and few of them steer it."""

    def __init__(
        self, body: Jaxpr, fixed: list[Deferred], initial: list[Deferred], on_grid: Callable[[JaxprEqn], Value]
    ) -> None:
        self.body, self._fixed, self._initial, self._on_grid = body, fixed, initial, on_grid
        self._variables = body.invars[len(fixed) : len(fixed) + len(initial)]
        self._histories: dict[int, list[Value]] = {}

    def is_plain(self) -> bool:
        """Whether a frame alone can compute it, which it cannot if an inner loop or scope does."""
        results = [variable for variable in self.body.outvars[: len(self._initial)] if is_whole_scalar(variable)]
        return not results or all(map(_is_plain, live_equations(self.body, results)))

    def trip_counts(self, test: Jaxpr, tested: list[Deferred], is_reached: np.ndarray, most: int) -> np.ndarray | None:
        """How many turns a `while` takes at each grid step. None if that is unknown, or more than `most`."""
        lengths, is_active = np.zeros(len(is_reached), int), is_reached
        wanted = _places_read(test, test.outvars[0], test.invars[len(tested) :])
        for state in itertools.islice(self._states(wanted), most + 1):
            goes_on = BranchingFrame(test, tested + state, self._on_grid).value(test.outvars[0])
            if goes_on is None:
                return None
            if not (is_active := is_active & goes_on).any():
                return lengths
            lengths += is_active
        return None

    def arguments(self, steps: int, turns: int) -> list[Deferred]:
        """The body's, with a lane for each turn of each grid step. A step's turns are side by side."""
        fixed = [functools.partial(_for_each_turn, operand, turns) for operand in self._fixed]
        carried = [functools.partial(self._before_turns, place, steps, turns) for place in range(len(self._initial))]
        return [functools.cache(argument) for argument in (*fixed, *carried)]

    def results(self, lengths: np.ndarray) -> list[Deferred]:
        """What the loop returns, after that many turns at each grid step."""

        def result(place: int) -> Value:
            history = self._history(place, int(lengths.max()))
            values = [history[length] for length in np.unique(lengths)]
            if any(value is None for value in values):
                return None
            return np.select([lengths == length for length in np.unique(lengths)], values, values[0])

        return [functools.partial(result, place) for place in range(len(self._initial))]

    def _before_turns(self, place: int, steps: int, turns: int) -> Value:
        values = self._history(place, turns)[:turns]
        if all(value is None for value in values):
            return None
        if any(value is None for value in values):
            raise PartlyKnown
        return np.stack([np.broadcast_to(value, steps) for value in values], axis=1).ravel()

    def _history(self, place: int, turns: int) -> list[Value]:
        """One place's value before each turn, and after the last."""
        if place not in self._histories:
            states = list(itertools.islice(self._states([place]), turns + 1))
            for found in self._dependencies([place]):
                self._histories[found] = [state[found]() for state in states]
        return self._histories[place]

    def _states(self, wanted: Sequence[int]) -> Iterator[list[Deferred]]:
        """Before each turn, without end. Places that `wanted` does not depend on are unknown."""
        needed = self._dependencies(wanted)
        values = [start() if place in needed else None for place, start in enumerate(self._initial)]
        while True:
            yield (state := [constant(value) for value in values])
            frame = BranchingFrame(self.body, self._fixed + state, self._on_grid)
            values = [frame.value(self.body.outvars[place]) if place in needed else None for place in range(len(state))]

    def _dependencies(self, wanted: Sequence[int]) -> set[int]:
        needed, pending = set(), list(wanted)
        while pending:
            if (place := pending.pop()) not in needed:
                needed.add(place)
                pending += _places_read(self.body, self.body.outvars[place], self._variables)
        return needed


def _places_read(jaxpr: Jaxpr, result: Any, variables: Sequence[Any]) -> list[int]:
    """Which of `variables` the jaxpr's `result` depends on."""
    operands = [result, *(operand for equation in live_equations(jaxpr, [result]) for operand in equation.invars)]
    identities = set(map(id, operands))
    return [place for place, variable in enumerate(variables) if id(variable) in identities]


def _is_plain(equation: Any) -> bool:
    inner = inner_jaxprs(equation)
    if inner and equation.primitive.name not in (*CALLS, "cond"):
        return False
    return all(_is_plain(part) for jaxpr in inner for part in jaxpr.eqns)


def _for_each_turn(operand: Deferred, turns: int) -> Value:
    value = operand()
    return np.repeat(value, turns) if isinstance(value, np.ndarray) and value.ndim else value
