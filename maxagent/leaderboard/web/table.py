"""Sorting, filtering and paging the table of a run's candidates."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.runs.standings import Standing

_LONGEST_SEARCH = 200

# Figures are sorted only within a standing's `group`, since those of different tiers do not compare.
ORDERS: dict[str, Callable[[Standing], Any]] = {
    "rank": lambda standing: standing.table_key,
    "number": lambda standing: standing.number,
    "change": lambda standing: standing.note or standing.operator,
    "verdict": lambda standing: standing.verdict,
    "time": lambda standing: (standing.group, standing.time_ms or 0),
    "speedup": lambda standing: (standing.group, -(standing.speedup or 0)),
    "roofline": lambda standing: (standing.group, -(standing.roofline_fraction or 0)),
    "review": lambda standing: (standing.decision is None, standing.decision or ""),
}
FILTERS: dict[str, Callable[[Standing], bool]] = {
    "all": lambda standing: True,
    "correct": lambda standing: not standing.has_failed,
    "unchecked": lambda standing: standing.is_unchecked,
    "failed": lambda standing: standing.has_failed and not standing.is_unchecked,
    "approved": lambda standing: standing.decision == "approved",
    "rejected": lambda standing: standing.decision == "rejected",
}


@dataclass(frozen=True)
class Query:
    """The rows that a reader asks for. `sort` is a key of `ORDERS`, and `show` one of `FILTERS`."""

    sort: str = "rank"
    reverse: bool = False
    show: str = "all"
    search: str = ""
    page: int = 1

    @classmethod
    def read(cls, parameters: Mapping[str, str]) -> "Query":
        """The query in a URL's parameters. One that makes no sense is ignored."""
        sort, show, page = (parameters.get(name, "") for name in ("sort", "show", "page"))
        return cls(
            sort=sort if sort in ORDERS else cls.sort,
            reverse=parameters.get("reverse") == "True",
            show=show if show in FILTERS else cls.show,
            search=parameters.get("search", "")[:_LONGEST_SEARCH],
            page=int(page) if re.fullmatch("[1-9][0-9]{0,8}", page) else cls.page,
        )

    def apply(self, standings: Sequence[Standing]) -> list[Standing]:
        """The matching rows of all pages, in their order."""
        rows = list(filter(FILTERS[self.show], standings))
        if search := self.search.strip().lower():
            rows = [row for row in rows if search in _searchable_text(row)]
        return sorted(rows, key=ORDERS[self.sort], reverse=self.reverse)


def _searchable_text(standing: Standing) -> str:
    return f"{standing.id} {standing.operator} {standing.note} {standing.verdict} {standing.reason}".lower()
