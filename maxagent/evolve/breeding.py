"""Choosing the next candidate. It depends only on the seed and on what was judged, so a run can be repeated."""

import collections
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from maxagent.evidence import TimeSource
from maxagent.evolve.bandit import Bandit
from maxagent.evolve.operators import Mutation, Operator, retuned
from maxagent.evolve.population import Member, Population, best_of, cost_of, holds_for, knobs_in
from maxagent.evolve.surrogate import promising_settings
from maxagent.runs import Candidate
from maxagent.source_files import fingerprint

# A new structure is often several times slower than the best until its knobs are tuned.
_YOUNG, _SHARE_OF_THE_YOUNG = 8, 1 / 3
_SHARE_OF_THE_BEST = 0.6
_RANK_DECAY = 0.6  # Each place down an island's archive is this much less likely to be a parent.
_RELATIVES, _PARENTS_PER_CHILD = 5, 12
_MEANINGFUL_GAIN = 0.01
_CARRIED_OVER = 5  # Of the best candidates that another source timed, how many are judged again.


@dataclass(frozen=True)
class Offspring:
    parent: Candidate
    operator: str
    mutation: Mutation


class Tune:
    """Set the knobs to what a model of this family's times finds most promising."""

    name, weight = "tune", 6.0

    def __init__(self, population: Population, is_new: Callable[[str], bool]) -> None:
        self._population, self._is_new = population, is_new

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        knobs, tried = knobs_in(parent.source), self._population.families[Member.of(parent).family]
        settings = promising_settings(knobs, tried, rng) if knobs else []
        children = (
            retuned(parent, {knob.name: value for knob, value in zip(knobs, one, strict=True)}) for one in settings
        )
        return next((child for child in children if child and self._is_new(child.source)), None)


class Breeder:
    """`load` gives a stored candidate by its id. Without it, all of them are kept in memory.

    It compares only times from `time_source`. A run has others if it moved to another machine, or if libtpu was
    installed or removed. Those candidates are set aside, and may be judged again. A rejected candidate is never a
    parent or a relative.
    """

    def __init__(
        self,
        operators: Sequence[Operator],
        seed: int,
        time_source: TimeSource,
        load: Callable[[str], Candidate] | None = None,
    ) -> None:
        self._given_operators, self._seed, self._time_source = operators, seed, time_source
        self._seen: set[bytes] = set()
        self._kept: dict[str, Candidate] | None = None if load else {}
        self._load = load or (lambda name: (self._kept or {})[name])
        self.start_over([])

    def start_over(self, candidates: Iterable[Candidate]) -> None:
        """Learn only from these, as they are now. What was claimed stays so."""
        self.population, self._bandit = Population(), Bandit()
        self._tune = Tune(self.population, self.is_new)
        self._operators = [self._tune, *self._given_operators]
        self._set_aside: set[bytes] = set()
        self._leaders_set_aside: dict[TimeSource, list[Candidate]] = collections.defaultdict(list)
        for candidate in candidates:
            self.add(candidate)

    def is_new(self, source: str) -> bool:
        return fingerprint(source) not in self._seen

    def claim(self, source: str) -> bool:
        """Whether it was new. From now on it is not."""
        is_new = self.is_new(source)
        self._seen.add(fingerprint(source))
        return is_new

    def add(self, candidate: Candidate) -> None:
        if self._kept is not None:
            self._kept[candidate.id] = candidate
        if candidate.decision == "rejected" or (candidate.run_result and not candidate.is_correct):
            self._seen.add(fingerprint(candidate.source))
            return self.population.skip()
        if not holds_for(candidate := self._comparable(candidate), self._time_source):
            return self._put_aside(candidate)
        best, member = self.population.best, self.population.add(candidate)
        self._seen.add(fingerprint(candidate.source))
        if candidate.parent and holds_for(parent := self._comparable(self._load(candidate.parent)), self._time_source):
            self._bandit.record(candidate.operator, (_beats(member, Member.of(parent)) + _beats(member, best)) / 2)

    def was_set_aside(self, source: str) -> bool:
        return fingerprint(source) in self._set_aside

    def leaders_set_aside(self) -> list[Candidate]:
        """The best few of each other source of times."""
        return [leader for leaders in self._leaders_set_aside.values() for leader in leaders]

    def breed(self, count: int, pending: int = 0) -> list[Offspring]:
        """Up to `count` children that are new, while `pending` others are being judged. None means none is left."""
        children: list[Offspring] = []
        for number in range(self.population.size + pending, self.population.size + pending + count):
            rng = random.Random(f"{self._seed}:{number}")
            options = itertools.chain(self._mutants(number, rng), self._last_resorts(rng))
            if child := next((one for one in options if self.claim(one.mutation.source)), None):
                children.append(child)
        return children

    def parent_and_rivals(self, number: int, rng: random.Random) -> tuple[Candidate, list[Candidate]]:
        """For a change of structure. The rivals are the best sound members of the other structures."""
        leaders = sorted(map(best_of, self.population.families.values()), key=lambda one: one.rank_key)
        parent = self._parent(self.population.elites(number), rng) if self.population.best else leaders[-1]
        rivals = [one for one in leaders if one.cost and one.family != parent.family][:_RELATIVES]
        return self._load(parent.id), [self._load(one.id) for one in rivals]

    def ranked_among_rules(self, others: Sequence[Operator], rng: random.Random) -> list[Operator]:
        return self._bandit.ranked([*self._operators, *others], rng)

    def record_nothing_from(self, operator: str) -> None:
        self._bandit.record(operator, 0)

    def _comparable(self, candidate: Candidate) -> Candidate:
        """A search among estimates goes on from a candidate's estimate, although a device has timed it since."""
        return candidate if holds_for(candidate, self._time_source) else candidate.as_in_its_run()

    def _put_aside(self, candidate: Candidate) -> None:
        self.population.skip()
        self._set_aside.add(fingerprint(candidate.source))
        if candidate.is_correct:
            leaders = self._leaders_set_aside[cost_of(candidate.result)[1]]
            leaders[:] = sorted([*leaders, candidate], key=lambda leader: leader.rank_key)[:_CARRIED_OVER]

    def _parent(self, elites: list[Member], rng: random.Random) -> Member:
        if self.population.best and (not elites or rng.random() < _SHARE_OF_THE_BEST):
            return self.population.best
        return rng.choices(elites, [_RANK_DECAY**rank for rank in range(len(elites))])[0]

    def _mutants(self, number: int, rng: random.Random) -> Iterator[Offspring]:
        population, elites = self.population, self.population.elites(number)
        relatives = [self._load(member.id) for member in elites[:_RELATIVES]]
        young = [members for members in population.families.values() if len(members) < _YOUNG and best_of(members).cost]
        for _ in range(_PARENTS_PER_CHILD if population.best else 0):
            operators = self._bandit.ranked(self._operators, rng)
            if young and rng.random() < _SHARE_OF_THE_YOUNG:
                member, operators = best_of(rng.choice(young)), [self._tune]
            else:
                member = self._parent(elites, rng)
            yield from self._children(self._load(member.id), operators, relatives, rng)

    def _last_resorts(self, rng: random.Random) -> Iterator[Offspring]:
        """Failures breed too, since a neighbour of a broken kernel may be sound. A broken one gets no new structure."""
        for member in sorted(map(best_of, self.population.families.values()), key=lambda one: one.rank_key):
            parent = self._load(member.id)
            is_sound = member.cost or not self.population.best
            yield from self._children(parent, self._operators if is_sound else [self._tune], [parent], rng)

    def _children(
        self, parent: Candidate, operators: Sequence[Operator], relatives: list[Candidate], rng: random.Random
    ) -> Iterator[Offspring]:
        for operator in operators:
            if mutation := operator.mutate(parent, relatives or [parent], rng):
                yield Offspring(parent, operator.name, mutation)


def _beats(member: Member, other: Member | None) -> bool:
    return bool(member.cost and (not other or not other.cost or member.cost < (1 - _MEANINGFUL_GAIN) * other.cost))
