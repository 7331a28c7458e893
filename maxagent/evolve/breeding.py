"""Choosing the next candidate. It depends only on the seed and on what was judged, so a run can be repeated."""

import collections
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from maxagent.evidence import TimeSource
from maxagent.evolve.bandit import Bandit
from maxagent.evolve.lessons import Lesson, apply_lessons
from maxagent.evolve.mutations import Mutation, Operator, Tune
from maxagent.evolve.population import MEANINGFUL_GAIN, Member, Population, best_of, fitness_of, is_comparable
from maxagent.runs import Candidate
from maxagent.source_files import fingerprint

# A new structure is often several times slower than the best until its knobs are tuned, so a family with fewer members
# than this gets a share of the children.
_YOUNG_FAMILY_SIZE = 8
_SHARE_OF_THE_YOUNG = 1 / 3
_SHARE_OF_THE_BEST = 0.6
_RANK_DECAY = 0.6  # Each place down an island's archive is this much less likely to be a parent.
_RELATIVES = 5  # How many other candidates an operator is shown.
_PARENTS_PER_CHILD = 12  # How many are tried for a new child, before the last resorts.
_CARRIED_OVER = 5  # Of the best candidates that another source timed, how many are judged again.


@dataclass(frozen=True)
class Offspring:
    """A child that has yet to be judged, with the parent and the name of the operator that made it."""

    parent: Candidate
    operator: str
    mutation: Mutation


class Breeder:
    """Learns from judged candidates, and chooses the parent and the operator of each new one.

    It compares only times from `time_source`. A run has others if it moved to another machine, or if libtpu was
    installed or removed. Those candidates are set aside, and may be judged again. A rejected candidate is never a
    parent or a relative. `load` gives a stored candidate by its id. `lessons` are tried on each young family first.
    """

    def __init__(
        self,
        operators: Sequence[Operator],
        seed: int,
        time_source: TimeSource,
        load: Callable[[str], Candidate],
        lessons: Sequence[Lesson] = (),
    ) -> None:
        self._given_operators = operators
        self._seed = seed
        self._time_source = time_source
        self._load = load
        self._lessons = lessons
        self._seen: set[bytes] = set()
        self.start_over([])

    def start_over(self, candidates: Iterable[Candidate]) -> None:
        """Forget what was learnt, and learn from `candidates`. Sources that were claimed stay so."""
        self.population = Population()
        self._bandit = Bandit()
        self._tune = Tune(self.population, self.is_new)
        self._operators = [self._tune, *self._given_operators]
        self._set_aside: set[bytes] = set()
        self._leaders_set_aside: dict[TimeSource, list[Candidate]] = collections.defaultdict(list)
        for candidate in candidates:
            self.add(candidate)

    def is_new(self, source: str) -> bool:
        return fingerprint(source) not in self._seen

    def claim(self, source: str) -> bool:
        """Reserve a source, so that it is never bred again. Return whether it was new."""
        is_new = self.is_new(source)
        self._seen.add(fingerprint(source))
        return is_new

    def add(self, candidate: Candidate) -> None:
        """Learn from a candidate's verdict, and reward the operator that made it."""
        failed_on_the_device = candidate.run_result is not None and not candidate.is_correct
        if candidate.decision == "rejected" or failed_on_the_device:
            self.claim(candidate.source)
            self.population.skip()
            return
        comparable = self._comparable(candidate)
        if comparable is None:
            self._put_aside(candidate.as_in_its_run())
            return
        self.claim(candidate.source)
        best_before = self.population.best
        member = self.population.add(comparable)
        parent = self._comparable(self._load(candidate.parent)) if candidate.parent else None
        if parent:
            # Half of the reward is for beating the parent, and half for beating the best.
            wins = [_beats(member, Member.of(parent)), _beats(member, best_before)]
            self._bandit.record(candidate.operator, sum(wins) / 2)

    def was_set_aside(self, source: str) -> bool:
        return fingerprint(source) in self._set_aside

    def leaders_set_aside(self) -> list[Candidate]:
        """The best few candidates of each other source of times."""
        return [leader for leaders in self._leaders_set_aside.values() for leader in leaders]

    def breed(self, pending: int = 0) -> Offspring | None:
        """Claim and return a new child, or None if none is left. `pending` counts those that are being judged."""
        number = self.population.size + pending
        rng = random.Random(f"{self._seed}:{number}")
        for child in itertools.chain(self._recalled(), self._mutants(number, rng), self._last_resorts(rng)):
            if self.claim(child.mutation.source):
                return child
        return None

    def parent_and_rivals(self, number: int, rng: random.Random) -> tuple[Candidate, list[Candidate]]:
        """A parent for a change of structure, and the best correct member of each of a few other families."""
        leaders = self.population.family_leaders()
        # While nothing is correct, the last leader is the latest failure.
        parent = self._choose_parent(self.population.elites(number), rng) if self.population.best else leaders[-1]
        rivals = [leader for leader in leaders if leader.cost and leader.family != parent.family]
        return self._load(parent.id), [self._load(rival.id) for rival in rivals[:_RELATIVES]]

    def ranked_among_own(self, others: Sequence[Operator], rng: random.Random) -> list[Operator]:
        """The breeder's own operators and `others`, in the order in which the bandit would try them."""
        return self._bandit.ranked([*self._operators, *others], rng)

    def record_nothing_from(self, operator: str) -> None:
        """Count it against an operator that it gave no new child."""
        self._bandit.record(operator, 0)

    def _comparable(self, candidate: Candidate) -> Candidate | None:
        """The candidate with a result that this search can learn from, if it has one.

        A search among estimates goes on from a candidate's estimate, although a device has timed it since.
        """
        for version in (candidate, candidate.as_in_its_run()):
            if is_comparable(version, self._time_source):
                return version
        return None

    def _put_aside(self, candidate: Candidate) -> None:
        self.population.skip()
        self._set_aside.add(fingerprint(candidate.source))
        if candidate.is_correct:
            source = fitness_of(candidate.result).source
            leaders = sorted([*self._leaders_set_aside[source], candidate], key=lambda leader: leader.rank_key)
            self._leaders_set_aside[source] = leaders[:_CARRIED_OVER]

    def _choose_parent(self, elites: list[Member], rng: random.Random) -> Member:
        if self.population.best and (not elites or rng.random() < _SHARE_OF_THE_BEST):
            return self.population.best
        return rng.choices(elites, [_RANK_DECAY**rank for rank in range(len(elites))])[0]

    def _young_leaders(self) -> list[Member]:
        """The best member of each family that has had little tuning, if it has a time."""
        young_families = [family for family in self.population.families.values() if len(family) < _YOUNG_FAMILY_SIZE]
        return [leader for leader in map(best_of, young_families) if leader.cost]

    def _recalled(self) -> Iterator[Offspring]:
        """Children with the knobs of earlier searches' winners."""
        for leader in self._young_leaders() if self._lessons else ():
            parent = self._load(leader.id)
            for mutation in apply_lessons(self._lessons, parent):
                yield Offspring(parent, "recall", mutation)

    def _mutants(self, number: int, rng: random.Random) -> Iterator[Offspring]:
        """Children of good parents, by the operators that the bandit favours. Some may have been seen before."""
        if self.population.best is None:
            return
        elites = self.population.elites(number)
        relatives = [self._load(member.id) for member in elites[:_RELATIVES]]
        young_leaders = self._young_leaders()
        for _ in range(_PARENTS_PER_CHILD):
            operators = self._bandit.ranked(self._operators, rng)
            if young_leaders and rng.random() < _SHARE_OF_THE_YOUNG:
                parent, operators = rng.choice(young_leaders), [self._tune]
            else:
                parent = self._choose_parent(elites, rng)
            if parent in young_leaders:  # Its first tries should be the surrogate's, which gain the most.
                operators = sorted(operators, key=lambda operator: operator is not self._tune)
            yield from _children(self._load(parent.id), operators, relatives, rng)

    def _last_resorts(self, rng: random.Random) -> Iterator[Offspring]:
        """Children of every family's leader, also of a broken one, whose neighbour may be correct.

        Once there is a correct kernel, a broken one is only tuned, and gets no new structure.
        """
        for leader in self.population.family_leaders():
            parent = self._load(leader.id)
            is_only_tuned = self.population.best is not None and not leader.cost
            yield from _children(parent, [self._tune] if is_only_tuned else self._operators, [parent], rng)


def _children(
    parent: Candidate, operators: Sequence[Operator], relatives: list[Candidate], rng: random.Random
) -> Iterator[Offspring]:
    for operator in operators:
        if mutation := operator.mutate(parent, relatives or [parent], rng):
            yield Offspring(parent, operator.name, mutation)


def _beats(member: Member, other: Member | None) -> bool:
    """Whether `member` has a time, and is clearly faster than `other` if that has one too."""
    if not member.cost:
        return False
    if other is None or not other.cost:
        return True
    return member.cost < (1 - MEANINGFUL_GAIN) * other.cost
