"""What a run's page makes of thousands of candidates: one page of the table, a family tree, and causes of failure."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.runs import KernelRun, Run
from maxagent.runs.standings import Standing

_NUMBERS = re.compile(r"-?\b\d[\d.e+-]*|\bnan\b|\binf\b")
_LONGEST_CHAIN, _MOST_CAUSES = 5, 12

ORDERS: dict[str, Callable[[Standing], Any]] = {
    "rank": lambda one: one.table_key,
    "number": lambda one: one.number,
    "change": lambda one: one.note or one.operator,
    "verdict": lambda one: one.verdict,
    "time": lambda one: (one.group, one.time_ms or 0),
    "speedup": lambda one: (one.group, -(one.speedup or 0)),
    "roofline": lambda one: (one.group, -(one.roofline_fraction or 0)),
    "review": lambda one: (one.decision is None, one.decision or ""),
}
FILTERS: dict[str, Callable[[Standing], bool]] = {
    "all": lambda one: True,
    "correct": lambda one: not one.has_failed,
    "failed": lambda one: one.has_failed,
    "approved": lambda one: one.decision == "approved",
    "rejected": lambda one: one.decision == "rejected",
}


@dataclass(frozen=True)
class Query:
    sort: str = "rank"
    reverse: bool = False
    show: str = "all"
    search: str = ""
    page: int = 1

    @classmethod
    def read(cls, given: Mapping[str, str]) -> "Query":
        """What makes no sense is ignored."""
        sort, show, page = given.get("sort", ""), given.get("show", ""), given.get("page", "")
        number = int(page) if re.fullmatch("[1-9][0-9]{0,8}", page) else 1
        reverse, search = given.get("reverse") == "True", given.get("search", "")[:200]
        return cls(sort if sort in ORDERS else "rank", reverse, show if show in FILTERS else "all", search, number)

    def apply(self, standings: Sequence[Standing]) -> list[Standing]:
        kept, needle = list(filter(FILTERS[self.show], standings)), self.search.strip().lower()
        if needle:
            kept = [
                one
                for one in kept
                if needle in f"{one.id} {one.operator} {one.note} {one.verdict} {one.reason}".lower()
            ]
        return sorted(kept, key=ORDERS[self.sort], reverse=self.reverse)


def describe(run: Run) -> str:
    """What sets a run's workload apart from others of its name."""
    if not isinstance(run, KernelRun) or not (workload := run.settings.get("workload")):
        return ""
    sizes = [f"{name}={size}" for name, size in workload.get("shape", {}).items()]
    return " ".join(filter(None, [*sizes, workload.get("dtype"), "with gradients" if workload.get("grad") else ""]))


def failures(standings: Sequence[Standing]) -> list[list[Standing]]:
    """By cause, the commonest first. Reasons that differ only in their numbers have one cause."""
    groups: dict[tuple[str, str], list[Standing]] = defaultdict(list)
    for one in standings:
        if one.has_failed:
            groups[one.verdict, one.rule or _NUMBERS.sub("", one.reason[:100])[:50]].append(one)
    return sorted(groups.values(), key=len, reverse=True)[:_MOST_CAUSES]


@dataclass(frozen=True)
class Branch:
    """`skipped` counts the ancestors just above it that are left out."""

    standing: Standing
    children: list["Branch"]
    skipped: int = 0

    def members(self) -> Iterator[Standing]:
        yield self.standing
        for child in self.children:
            yield from child.members()


def lineage(standings: Sequence[Standing], leaders: Sequence[Standing]) -> list[Branch]:
    """The trees that lead to `leaders`. Of a long line without a fork or a leader, only the end is kept."""
    by_id = {standing.id: standing for standing in standings}
    children: dict[str | None, list[Standing]] = defaultdict(list)
    reached = set()
    for leader in leaders:
        ancestor: Standing | None = leader
        while ancestor and ancestor.id not in reached:
            reached.add(ancestor.id)
            children[ancestor.parent if ancestor.parent in by_id else None].append(ancestor)
            ancestor = by_id.get(ancestor.parent or "")
    leading = {leader.id for leader in leaders}

    def grow(standing: Standing, skipped: int = 0) -> Branch:
        return Branch(standing, [shorten(child) for child in children[standing.id]], skipped)

    def shorten(start: Standing) -> Branch:
        chain = [start]
        while chain[-1].id not in leading and len(children[chain[-1].id]) == 1:
            chain.append(children[chain[-1].id][0])
        skipped = max(len(chain) - _LONGEST_CHAIN, 0)
        return grow(chain[skipped], skipped)

    return [grow(root) for root in children[None]]
