"""The scalars that a kernel's loop carries, at each iteration. With them, all iterations can be walked at once."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.analysis.scalars import (
    BranchingFrame,
    Deferred,
    GridQuery,
    Value,
    any_unknown,
    constant,
    is_integral_scalar,
)
from maxagent.judge.worker.jaxpr.jaxprs import CALLS, inner_jaxprs, live_equations


class PartlyKnown(Exception):
    """A carried value is known at some iterations only, which one array over all iterations cannot express."""


class Carry:
    """The carry of one loop. A "slot" is a position in it.

    Only the slots that are asked for are computed: a pipeline carries many counters, and few of them decide anything.
    """

    def __init__(self, body: Jaxpr, consts: list[Deferred], initial: list[Deferred], query_grid: GridQuery) -> None:
        self.body = body
        self._consts = consts
        self._initial = initial
        self._query_grid = query_grid
        self._slots = range(len(initial))
        self._variables = body.invars[len(consts) : len(consts) + len(initial)]
        self._histories: dict[int, list[Value]] = {}

    def is_plain(self) -> bool:
        """Whether a frame alone can compute the carried scalars, which it cannot if an inner loop or scope does."""
        scalars = list(filter(is_integral_scalar, self.body.outvars[: len(self._initial)]))
        return not scalars or all(map(_holds_only_calls_and_branches, live_equations(self.body, scalars)))

    def trip_counts(
        self, cond: Jaxpr, cond_consts: list[Deferred], is_reached: np.ndarray, limit: int
    ) -> np.ndarray | None:
        """Return how many iterations a `while` makes at each grid step, or None if that is unknown or over `limit`."""
        counts = np.zeros(len(is_reached), int)
        is_active = is_reached
        tested_slots = _dependencies_among(cond, cond.outvars[0], cond.invars[len(cond_consts) :])
        for state in itertools.islice(self._states(tested_slots), limit + 1):
            continues = BranchingFrame(cond, cond_consts + state, self._query_grid).value(cond.outvars[0])
            if continues is None:
                return None
            is_active = is_active & continues
            if not is_active.any():
                return counts
            counts += is_active
        return None

    def arguments(self, steps: int, iterations: int) -> list[Deferred]:
        """Return the body's arguments, with an entry for each iteration of each grid step, iterations fastest."""
        consts = [functools.partial(_repeated, const, iterations) for const in self._consts]
        carried = [functools.partial(self._before_each_iteration, slot, steps, iterations) for slot in self._slots]
        return [functools.cache(argument) for argument in (*consts, *carried)]

    def results(self, trip_counts: np.ndarray) -> list[Deferred]:
        """Return the loop's results, given how many iterations it makes at each grid step."""

        def result(slot: int) -> Value:
            history = self._history(slot, int(trip_counts.max()))
            distinct_counts = np.unique(trip_counts)
            values = [history[count] for count in distinct_counts]
            if any_unknown(values):
                return None
            return np.select([trip_counts == count for count in distinct_counts], values, values[0])

        return [functools.partial(result, slot) for slot in self._slots]

    def _before_each_iteration(self, slot: int, steps: int, iterations: int) -> Value:
        values = self._history(slot, iterations)[:iterations]
        if all(value is None for value in values):
            return None
        if any_unknown(values):
            raise PartlyKnown
        return np.stack([np.broadcast_to(value, steps) for value in values], axis=1).ravel()

    def _history(self, slot: int, iterations: int) -> list[Value]:
        """Return a slot's value before each iteration, and after the last."""
        if slot not in self._histories:
            states = list(itertools.islice(self._states([slot]), iterations + 1))
            for computed_slot in self._needed_slots([slot]):
                self._histories[computed_slot] = [state[computed_slot]() for state in states]
        return self._histories[slot]

    def _states(self, wanted_slots: Sequence[int]) -> Iterator[list[Deferred]]:
        """Yield the carry before each iteration, without end. Slots that `wanted_slots` do not need are unknown."""
        needed = self._needed_slots(wanted_slots)
        values = [self._initial[slot]() if slot in needed else None for slot in self._slots]
        while True:
            state = [constant(value) for value in values]
            yield state
            frame = BranchingFrame(self.body, self._consts + state, self._query_grid)
            values = [frame.value(self.body.outvars[slot]) if slot in needed else None for slot in self._slots]

    def _needed_slots(self, wanted_slots: Sequence[int]) -> set[int]:
        """Return the wanted slots, and all that they depend on over any number of iterations."""
        needed: set[int] = set()
        pending = list(wanted_slots)
        while pending:
            slot = pending.pop()
            if slot not in needed:
                needed.add(slot)
                pending += _dependencies_among(self.body, self.body.outvars[slot], self._variables)
        return needed


def _dependencies_among(jaxpr: Jaxpr, result: Any, variables: Sequence[Any]) -> list[int]:
    """Return the positions of those `variables` that the jaxpr's `result` depends on."""
    operands = [operand for equation in live_equations(jaxpr, [result]) for operand in equation.invars]
    used_ids = set(map(id, [result, *operands]))  # Literals cannot be hashed.
    return [position for position, variable in enumerate(variables) if id(variable) in used_ids]


def _holds_only_calls_and_branches(equation: JaxprEqn) -> bool:
    bodies = inner_jaxprs(equation)
    if bodies and equation.primitive.name not in (*CALLS, "cond"):
        return False
    return all(_holds_only_calls_and_branches(inner) for body in bodies for inner in body.eqns)


def _repeated(const: Deferred, iterations: int) -> Value:
    value = const()
    is_per_step = isinstance(value, np.ndarray) and value.ndim > 0
    return np.repeat(value, iterations) if is_per_step else value
