"""Choosing the next generation. It depends only on the seed and on what was judged, so a run can be repeated."""

import ast
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from maxagent.evolve.operators import Mutation, Operator, knobs_of, retuned
from maxagent.runs import Candidate
from maxagent.source_files import parse_source

_RANK_DECAY = 0.45  # Each place down the leaderboard is this much less likely to be a parent.
_MOST_PARENTS = 20
_TRIES_PER_CHILD = 40


@dataclass(frozen=True)
class Offspring:
    parent: Candidate
    operator: str
    mutation: Mutation


class Breeder:
    def __init__(self, operators: Sequence[Operator], seed: int) -> None:
        self._operators = operators
        self._seed = seed
        self._population: list[Candidate] = []
        self._seen: set[int] = set()

    def add(self, candidate: Candidate) -> None:
        self._population.append(candidate)
        self._population.sort(key=lambda member: member.rank_key)
        self._seen.add(_fingerprint(candidate.source))

    def breed(self, count: int) -> list[Offspring]:
        """Up to `count` children that are new. Fewer means that every setting of the knobs has been tried."""
        rng = random.Random(f"{self._seed}:{len(self._population)}")
        children = []
        for child in itertools.chain(self._mutants(rng, count * _TRIES_PER_CHILD), self._remaining_settings()):
            if (fingerprint := _fingerprint(child.mutation.source)) not in self._seen:
                self._seen.add(fingerprint)
                children.append(child)
                if len(children) == count:
                    break
        return children

    def _mutants(self, rng: random.Random, tries: int) -> Iterator[Offspring]:
        # Failures breed only while nothing works: a neighbour of a broken seed may be sound.
        parents = ([member for member in self._population if member.is_correct] or self._population)[:_MOST_PARENTS]
        chances = [_RANK_DECAY**rank for rank in range(len(parents))]
        for _ in range(tries):
            (parent,) = rng.choices(parents, chances)
            (operator,) = rng.choices(self._operators, [operator.weight for operator in self._operators])
            if mutation := operator.mutate(parent, parents, rng):
                yield Offspring(parent, operator.name, mutation)

    def _remaining_settings(self) -> Iterator[Offspring]:
        best, first = self._population[0], min(self._population, key=lambda member: member.number)
        knobs = knobs_of(first)
        for values in itertools.product(*(knob.choices for knob in knobs)):
            if mutation := retuned(best, {knob.name: value for knob, value in zip(knobs, values, strict=True)}):
                yield Offspring(best, "sweep", mutation)


def _fingerprint(source: str) -> int:
    """The same for files that differ only in comments, layout or quoting."""
    try:
        return hash(ast.dump(parse_source(source)))
    except SyntaxError:
        return hash(source)
