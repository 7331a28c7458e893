"""Operators that take long to answer, as a language model does. They work beside the evaluations."""

import concurrent.futures
import random
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from maxagent.evolve.breeding import Breeder, Offspring
from maxagent.evolve.budget import Budget
from maxagent.evolve.operators import Mutation, Operator
from maxagent.judge import Judge
from maxagent.progress import Listener
from maxagent.runs import Candidate, Run, Store
from maxagent.runs.settings import StoredLlm

_MOST_AT_ONCE = 2
_MOST_FRUITLESS = 6  # In a row, before a search that has nothing else to try ends.
_FAVOURED_RANKS = 2


class SlowOperator(Operator, Protocol):
    """Its `mutate` runs on a thread of its own."""

    def can_mutate(self, parent: Candidate, population: Sequence[Candidate]) -> bool: ...

    def absence(self) -> tuple[float, str | None]:
        """For how many seconds it cannot work, and why."""


class Helper(Protocol):
    """An assistant at work on one run."""

    def operators(self, judge: Judge) -> Sequence[SlowOperator]: ...

    def earlier_children(self) -> Sequence[Offspring]:
        """All that it has bred in this run. A kill may have kept some from being judged."""


class Assistant(Protocol):
    """`maxagent.Llm` is one."""

    def to_json(self) -> StoredLlm: ...

    def join(self, store: Store, run: Run, on_progress: Listener) -> Helper: ...


class Background:
    """The mutations that are under way. Each holds a place in the budget, so that its child will be judged."""

    def __init__(self, operators: Sequence[SlowOperator], breeder: Breeder, seed: int) -> None:
        self._operators, self._breeder, self._seed = operators, breeder, seed
        self._open: dict[concurrent.futures.Future[Mutation | None], tuple[str, Candidate]] = {}
        self._started = self._fruitless = 0

    def __len__(self) -> int:
        return len(self._open)

    def start(self, number: int, *, is_last_resort: bool = False) -> bool:
        """Start one for candidate `number`, if it is the first, the bandit favours it, or no rule has anything left."""
        if not self._operators or len(self) >= _MOST_AT_ONCE or (is_last_resort and self._fruitless >= _MOST_FRUITLESS):
            return False
        rng = random.Random(f"{self._seed}:{number}:{self._started}")
        parent, relatives = self._breeder.parent_and_rivals(number, rng)
        able = [operator for operator in self._operators if operator.can_mutate(parent, relatives)]
        ranked = self._breeder.ranked_among_rules(able, rng)
        considered = ranked if is_last_resort or not self._started else ranked[:_FAVOURED_RANKS]
        operator = next((one for one in considered if one in able), None)
        if operator is None:
            return False
        future: concurrent.futures.Future[Mutation | None] = concurrent.futures.Future()

        def work() -> None:
            try:
                future.set_result(operator.mutate(parent, relatives, rng))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # Unlike an executor's, it does not hold up Ctrl-C.
        self._open[future], self._started = (operator.name, parent), self._started + 1
        return True

    def harvest(self) -> list[Offspring]:
        """The new children of those that have ended."""
        children = []
        for future in [one for one in self._open if one.done()]:
            (operator, parent), mutation = self._open.pop(future), future.result()
            if mutation and self._breeder.claim(mutation.source):
                children.append(Offspring(parent, operator, mutation))
                self._fruitless = 0
            else:
                self._breeder.record_nothing_from(operator)
                self._fruitless += 1
        return children

    def wait(self, budget: Budget) -> bool:
        """Until one has ended. False if none will, or the time runs out first."""
        while self._open and not budget.is_out_of_time():
            if concurrent.futures.wait(self._open, 1, concurrent.futures.FIRST_COMPLETED).done:
                return True
        return False

    def absence(self) -> tuple[float, str | None]:
        """That of the operator which returns first."""
        return min((one.absence() for one in self._operators), key=lambda pair: pair[0], default=(0, None))

    def outlast_outage(self, budget: Budget) -> bool:
        """False if there is none that will end in time. Only a search with a time limit waits."""
        seconds_away = self.absence()[0]
        if budget.seconds is None or not seconds_away or budget.is_out_of_time(seconds_away):
            return False
        while (seconds := self.absence()[0]) and not budget.is_out_of_time():
            time.sleep(min(seconds, 1))
        self._fruitless = 0
        return True
