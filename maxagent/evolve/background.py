"""Running slow operators, such as a language model's, on threads beside the evaluations."""

import concurrent.futures
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from maxagent.evolve.assistance import SlowOperator
from maxagent.evolve.breeding import Breeder, Offspring
from maxagent.evolve.budget import Budget
from maxagent.evolve.mutations import Mutation
from maxagent.runs import Candidate

_MOST_AT_ONCE = 2
_MOST_FRUITLESS = 6  # In a row, before a search that has nothing else to try ends.
_FAVOURED_RANKS = 2  # A slow operator is used when the bandit ranks it among this many.


class BackgroundMutations:
    """The slow mutations that are under way. Each holds a place in the budget, so that its child will be judged."""

    def __init__(self, operators: Sequence[SlowOperator], breeder: Breeder, seed: int) -> None:
        self._operators = operators
        self._breeder = breeder
        self._seed = seed
        self._running: dict[Future[Mutation | None], tuple[str, Candidate]] = {}  # Each one's operator and parent.
        self._started = 0
        self._fruitless = 0

    def __len__(self) -> int:
        return len(self._running)

    def start(self, number: int, *, is_last_resort: bool = False) -> bool:
        """Perhaps start a mutation for candidate `number`, and return whether one started.

        One starts if it is the first, if the bandit favours its operator, or if no other operator has anything left.
        """
        if not self._operators or len(self) >= _MOST_AT_ONCE:
            return False
        if is_last_resort and self._fruitless >= _MOST_FRUITLESS:
            return False
        rng = random.Random(f"{self._seed}:{number}:{self._started}")
        parent, rivals = self._breeder.parent_and_rivals(number, rng)
        able = [operator for operator in self._operators if operator.can_mutate(parent, rivals)]
        ranked = self._breeder.ranked_among_own(able, rng)
        if self._started and not is_last_resort:
            ranked = ranked[:_FAVOURED_RANKS]
        chosen = next((operator for operator in ranked if operator in able), None)
        if chosen is None:
            return False
        self._running[_on_a_thread(lambda: chosen.mutate(parent, rivals, rng))] = chosen.name, parent
        self._started += 1
        return True

    def collect(self) -> list[Offspring]:
        """The new children of the mutations that have ended."""
        children = []
        for future in [future for future in self._running if future.done()]:
            operator, parent = self._running.pop(future)
            mutation = future.result()
            if mutation and self._breeder.claim(mutation.source):
                children.append(Offspring(parent, operator, mutation))
                self._fruitless = 0
            else:
                self._breeder.record_nothing_from(operator)
                self._fruitless += 1
        return children

    def wait(self, budget: Budget) -> bool:
        """Wait until a mutation has ended. Return False if none is running, or if the time runs out first."""
        while self._running and not budget.is_out_of_time():
            if concurrent.futures.wait(self._running, 1, concurrent.futures.FIRST_COMPLETED).done:
                return True
        return False

    def outage(self) -> str | None:
        """Why none of the operators can work at present, if that is so."""
        seconds, reason = self._shortest_absence()
        return reason if seconds else None

    def wait_out_outage(self, budget: Budget) -> bool:
        """Wait until an operator can work again, but only if the search has a time limit and that comes before it.

        Return whether it waited.
        """
        seconds, _ = self._shortest_absence()
        if budget.seconds is None or not seconds or budget.is_out_of_time(after_seconds=seconds):
            return False
        while seconds and not budget.is_out_of_time():
            time.sleep(min(seconds, 1))
            seconds, _ = self._shortest_absence()
        self._fruitless = 0
        return True

    def _shortest_absence(self) -> tuple[float, str | None]:
        absences = [operator.absence() for operator in self._operators]
        return min(absences, key=lambda absence: absence[0], default=(0, None))


def _on_a_thread(mutate: Callable[[], Mutation | None]) -> Future[Mutation | None]:
    """Start `mutate` on a daemon thread. An executor's thread would hold up Ctrl-C."""
    future: Future[Mutation | None] = Future()

    def work() -> None:
        try:
            future.set_result(mutate())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
