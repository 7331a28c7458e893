"""What a search remembers of its candidates: a few numbers each. Their sources stay in the store."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from maxagent.evidence import TimeSource, time_source
from maxagent.kernels.knobs import Knob, KnobError, read_knobs, write_knobs
from maxagent.runs import Candidate, StoredResult, ranking
from maxagent.source_files import fingerprint

MEANINGFUL_GAIN = 0.01  # A smaller share of the time does not count as progress.

_ISLANDS = 3
_MIGRATION_INTERVAL = 8 * _ISLANDS  # In candidates.


def knobs_of(candidate: Candidate) -> list[Knob]:
    """A candidate's knobs. One whose `KNOBS` cannot be read has none."""
    return knobs_in(candidate.source)


def knobs_in(source: str) -> list[Knob]:
    try:
        return read_knobs(source)
    except (SyntaxError, KnobError):
        return []


def structure_of(source: str) -> bytes:
    """A digest that is the same for kernels that differ only in the values of their knobs."""
    knobs = knobs_in(source)
    return fingerprint(write_knobs(source, {knob.name: None for knob in knobs}) if knobs else source)


class Fitness(NamedTuple):
    """What a search learns from a result: a cost to lower, if it has one, and where that comes from."""

    cost: float | None
    source: TimeSource


def fitness_of(result: StoredResult) -> Fitness:
    """A result's fitness. A cluster measures only some candidates, so there all of them go by their estimates."""
    diagnosis = result.get("diagnosis", {})
    if diagnosis.get("estimate_basis") and diagnosis["estimated_ms"]:
        return Fitness(diagnosis["estimated_ms"], time_source("estimated", diagnosis["estimate_basis"]))
    return Fitness(ranking.cost_of(result), time_source(result["evidence"], result["basis"]))


def is_comparable(candidate: Candidate, source: TimeSource) -> bool:
    """Whether a search whose times come from `source` can learn from this candidate's verdict."""
    result = candidate.result
    if candidate.is_correct:
        return fitness_of(result).source == source
    if "withdrawn_verdict" in result.get("diagnosis", {}):  # The machine was at fault.
        return False
    # Our own rules stand in for an absent compiler, which may accept what they refuse.
    was_judged_by_rules = result["evidence"] == "estimated" and result["basis"] == "lowered"
    if was_judged_by_rules and result["verdict"] == "invalid":
        return source == "lowered"
    return True


class Niche(NamedTuple):
    """A cell of a MAP-Elites archive. Members compete only with the others in theirs, which keeps a search varied."""

    family: bytes
    switches: tuple[str, ...]  # The values of the knobs that are not numbers.
    bound: str | None  # What limits its time.
    vmem_magnitude: int


@dataclass(frozen=True, slots=True)
class Member:
    """A candidate in brief. Those of one `family` differ only in the `values` of their knobs."""

    id: str
    number: int
    family: bytes
    values: tuple[Any, ...]
    cost: float | None  # A failure has none.
    rank_key: ranking.Rank
    niche: Niche
    vmem_share: float | None  # Of its limit. It is above 1 for a kernel that was refused for that.

    @classmethod
    def of(cls, candidate: Candidate) -> "Member":
        knobs, result = knobs_of(candidate), candidate.result
        niche = Niche(
            family=structure_of(candidate.source),
            switches=tuple(repr(knob.value) for knob in knobs if not knob.is_numeric),
            bound=result.get("diagnosis", {}).get("bound"),
            vmem_magnitude=int(math.log(result.get("vmem_bytes") or 1, 4)),
        )
        values = tuple(knob.value for knob in knobs)
        cost = fitness_of(result).cost if candidate.is_correct else None
        share = _vmem_share(result)
        if cost and share:  # The compiler has accepted it, whatever we counted.
            share = min(share, 1.0)
        return cls(candidate.id, candidate.number, niche.family, values, cost, candidate.rank_key, niche, share)

    def outranks(self, other: "Member | None") -> bool:
        """Whether it has a time, and ranks above `other` if there is one."""
        return self.cost is not None and (other is None or self.rank_key < other.rank_key)


def _vmem_share(result: StoredResult) -> float | None:
    diagnosis = result.get("diagnosis", {})
    used, limit = diagnosis.get("vmem_bytes"), diagnosis.get("vmem_limit_bytes")
    return used / limit if used and limit else None


def best_of(members: Iterable[Member]) -> Member:
    return min(members, key=lambda member: member.rank_key)


def best_first(members: Iterable[Member]) -> list[Member]:
    return sorted(members, key=lambda member: member.rank_key)


class Archive:
    """The best member of each niche on one island."""

    def __init__(self) -> None:
        self._elites: dict[Niche, Member] = {}

    def offer(self, member: Member) -> None:
        if member.outranks(self._elites.get(member.niche)):
            self._elites[member.niche] = member

    def elites(self) -> list[Member]:
        return best_first(self._elites.values())


class Population:
    """A search's members, by family and on islands. It follows from the candidates, so a resumed run has the same.

    The islands take turns to get a candidate, and all of them get each seed. Now and then each gets its neighbour's
    best.
    """

    def __init__(self) -> None:
        self.families: dict[bytes, list[Member]] = {}
        self.best: Member | None = None
        self.size = 0
        self.since_improvement = 0
        self._islands = [Archive() for _ in range(_ISLANDS)]

    def add(self, candidate: Candidate) -> Member:
        member = Member.of(candidate)
        self.families.setdefault(member.family, []).append(member)
        homes = self._islands if candidate.parent is None else [self._island_of(member.number)]
        for island in homes:
            island.offer(member)
        self.size += 1
        self.since_improvement += 1
        if member.outranks(self.best):
            if self.best is None or _is_clearly_better(member.rank_key, self.best.rank_key):
                self.since_improvement = 0
            self.best = member
        if self.size % _MIGRATION_INTERVAL == 0:
            self._exchange_elites()
        return member

    def skip(self) -> None:
        """Count a candidate that is no member."""
        self.size += 1

    def elites(self, number: int) -> list[Member]:
        """The elites of the island that candidate `number` belongs to, best first."""
        return self._island_of(number).elites()

    def family_leaders(self) -> list[Member]:
        """The best member of each family, best first."""
        return best_first(map(best_of, self.families.values()))

    def _island_of(self, number: int) -> Archive:
        return self._islands[number % _ISLANDS]

    def _exchange_elites(self) -> None:
        elites = [island.elites() for island in self._islands]
        for number, island in enumerate(self._islands):
            if neighbours := elites[(number + 1) % _ISLANDS]:
                island.offer(neighbours[0])


def _is_clearly_better(rank: ranking.Rank, other: ranking.Rank) -> bool:
    return (rank.tier, rank.cost) < (other.tier, (1 - MEANINGFUL_GAIN) * other.cost)
