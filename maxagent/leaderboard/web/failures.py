"""Grouping a run's failures by their cause."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from maxagent.runs.standings import FailureSite, Standing

_MOST_CAUSES = 12


def failures_by_cause(standings: Sequence[Standing], sites: Mapping[str, FailureSite]) -> list[list[Standing]]:
    """The largest groups of failures that have one cause, the largest first. `sites` are by the candidates' ids."""
    groups: dict[Hashable, list[Standing]] = defaultdict(list)
    for standing in standings:
        if standing.has_failed and not standing.is_unchecked:
            groups[standing.verdict, _cause(standing, sites.get(standing.id))].append(standing)
    return sorted(groups.values(), key=len, reverse=True)[:_MOST_CAUSES]


def _cause(standing: Standing, site: FailureSite | None) -> Hashable:
    """The rule that a kernel broke, or else where it failed. One with neither joins only those with the same reason."""
    if standing.rule:
        return standing.rule
    if site and any(fact is not None for fact in site):
        return site
    return standing.reason
