"""What an operator is, and what it returns."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from maxagent.runs import Candidate


@dataclass(frozen=True)
class Mutation:
    """A whole kernel file, and a few words on how it differs from its parent."""

    source: str
    note: str


class Operator(Protocol):
    """A way to make a child from a parent kernel.

    `weight` is the search's first guess at how often that pays. The simplest operators have about 1.
    """

    name: str
    weight: float

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        """Return a child of `parent`, or None if there is nothing to offer.

        `population` holds good relatives, best first, and each candidate's `result` holds its diagnosis. Draw only
        from `rng`, so that a search can be repeated.
        """
