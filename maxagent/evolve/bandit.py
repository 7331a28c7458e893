"""Choosing among operators by how their children have fared."""

import collections
import random
from collections.abc import Sequence

from maxagent.evolve.operators import Operator

_MEMORY = 0.97  # What pays changes as a search goes on, so older outcomes fade.
_PRIOR_FAILURES = 6.0


class Bandit:
    """Thompson sampling. An operator's `weight` is how many successes it starts with."""

    def __init__(self) -> None:
        self._outcomes: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])

    def record(self, operator: str, reward: float) -> None:
        """`reward` is from 0 to 1."""
        for outcome in self._outcomes.values():
            outcome[:] = _MEMORY * outcome[0], _MEMORY * outcome[1]
        self._outcomes[operator][0] += reward
        self._outcomes[operator][1] += 1 - reward

    def ranked(self, operators: Sequence[Operator], rng: random.Random) -> list[Operator]:
        def draw(operator: Operator) -> float:
            won, lost = self._outcomes[operator.name]
            return rng.betavariate(operator.weight + won, _PRIOR_FAILURES + lost)

        return sorted(operators, key=draw, reverse=True)
