"""Choosing among operators by how their children have fared."""

import collections
import random
from collections.abc import Sequence
from dataclasses import dataclass

from maxagent.evolve.mutations import Operator

_DECAY = 0.97  # What pays changes as a search goes on, so older outcomes fade.
_PRIOR_FAILURES = 6.0


@dataclass
class _Tally:
    """The faded sums of one operator's outcomes."""

    successes: float = 0.0
    failures: float = 0.0


class Bandit:
    """Thompson sampling over operators. An operator's `weight` is how many successes it starts with."""

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = collections.defaultdict(_Tally)

    def record(self, operator: str, reward: float) -> None:
        """Count one use of an operator, with a `reward` from 0 to 1."""
        for tally in self._tallies.values():
            tally.successes *= _DECAY
            tally.failures *= _DECAY
        self._tallies[operator].successes += reward
        self._tallies[operator].failures += 1 - reward

    def ranked(self, operators: Sequence[Operator], rng: random.Random) -> list[Operator]:
        """The operators in the order in which to try them, by one draw of each one's chance of success."""

        def draw(operator: Operator) -> float:
            tally = self._tallies[operator.name]
            return rng.betavariate(operator.weight + tally.successes, _PRIOR_FAILURES + tally.failures)

        return sorted(operators, key=draw, reverse=True)
