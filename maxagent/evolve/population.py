"""What a search remembers of its candidates: a few numbers each. Their sources stay in the store."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from maxagent.evidence import TimeSource, time_source
from maxagent.kernels.knobs import Knob, KnobError, read_knobs, write_knobs
from maxagent.runs import Candidate, StoredResult, ranking
from maxagent.source_files import fingerprint

ISLANDS = 3
_MIGRATION_INTERVAL = 8 * ISLANDS  # Candidates.


def knobs_in(source: str) -> list[Knob]:
    try:
        return read_knobs(source)
    except (SyntaxError, KnobError):
        return []


def cost_of(result: StoredResult) -> tuple[float | None, TimeSource]:
    """What a search learns from a result. On a cluster only some are measured, so all go by estimates."""
    facts = result.get("diagnosis", {})
    if facts.get("estimate_basis") and facts["estimated_ms"]:
        return facts["estimated_ms"], time_source("estimated", facts["estimate_basis"])
    return ranking.cost_of(result), time_source(result["evidence"], result["basis"])


def holds_for(candidate: Candidate, source: TimeSource) -> bool:
    """Whether a search whose times come from `source` can learn from this verdict."""
    result = candidate.result
    if candidate.is_correct:
        return cost_of(result)[1] == source
    if "withdrawn_verdict" in result.get("diagnosis", {}):  # The machine was at fault.
        return False
    # Our own rules stand in for an absent compiler, which may accept what they refuse.
    is_refused_by_rules = (result["verdict"], result["evidence"], result["basis"]) == (
        "invalid",
        "estimated",
        "lowered",
    )
    return source == "lowered" or not is_refused_by_rules


@dataclass(frozen=True, slots=True)
class Member:
    """`family` is shared by sources that differ only in their knobs' values, and `cost` is None for a failure."""

    id: str
    number: int
    family: bytes
    values: tuple[Any, ...]
    cost: float | None
    rank_key: ranking.Rank
    niche: tuple[Any, ...]

    @classmethod
    def of(cls, candidate: Candidate) -> "Member":
        knobs, result = knobs_in(candidate.source), candidate.result
        family = fingerprint(
            write_knobs(candidate.source, {knob.name: None for knob in knobs}) if knobs else candidate.source
        )
        facts = result.get("diagnosis", {})
        cost = cost_of(result)[0] if candidate.is_correct else None
        switches = tuple(repr(knob.value) for knob in knobs if not knob.is_numeric)
        vmem = int(math.log(result.get("vmem_bytes") or 1, 4))
        niche = family, switches, facts.get("bound"), vmem
        return cls(
            candidate.id, candidate.number, family, tuple(knob.value for knob in knobs), cost, candidate.rank_key, niche
        )


class Archive:
    """The best member of each niche. A niche is a structure, what bounds its time, and roughly its use of VMEM."""

    def __init__(self) -> None:
        self._elites: dict[tuple[Any, ...], Member] = {}

    def offer(self, member: Member) -> None:
        holder = self._elites.get(member.niche)
        if member.cost is not None and (holder is None or member.rank_key < holder.rank_key):
            self._elites[member.niche] = member

    def elites(self) -> list[Member]:
        """Best first."""
        return sorted(self._elites.values(), key=lambda member: member.rank_key)


class Population:
    """All of it follows from the candidates in their order, so a resumed run has the same.

    The islands take turns: candidate `n` belongs to island `n % ISLANDS`. Now and then each gets its neighbour's best.
    """

    def __init__(self) -> None:
        self.families: dict[bytes, list[Member]] = {}
        self.best: Member | None = None
        self.size = self.since_improvement = 0
        self._islands = [Archive() for _ in range(ISLANDS)]

    def add(self, candidate: Candidate) -> Member:
        member = Member.of(candidate)
        self.families.setdefault(member.family, []).append(member)
        for island in self._islands if candidate.parent is None else [self._islands[member.number % ISLANDS]]:
            island.offer(member)
        self.size += 1
        self.since_improvement += 1
        if member.cost is not None and (self.best is None or member.rank_key < self.best.rank_key):
            if self.best is None or _is_clearly_better(member.rank_key, self.best.rank_key):
                self.since_improvement = 0
            self.best = member
        if self.size % _MIGRATION_INTERVAL == 0:
            emigrants = [island.elites()[:1] for island in self._islands]
            for island, arrivals in zip(self._islands, [*emigrants[1:], emigrants[0]], strict=True):
                for arrival in arrivals:
                    island.offer(arrival)
        return member

    def skip(self) -> None:
        """Count a candidate that is no member."""
        self.size += 1

    def elites(self, number: int) -> list[Member]:
        """Of the island that candidate `number` belongs to."""
        return self._islands[number % ISLANDS].elites()


def _is_clearly_better(rank: ranking.Rank, other: ranking.Rank) -> bool:
    return (rank.tier, rank.cost) < (other.tier, 0.99 * other.cost)


def best_of(members: Iterable[Member]) -> Member:
    return min(members, key=lambda member: member.rank_key)
