"""`maxagent leaderboard --html` as a function."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from markupsafe import Markup

from maxagent.leaderboard.web.failures import failures_by_cause
from maxagent.leaderboard.web.lineage import family_trees
from maxagent.leaderboard.web.migrations import out_folder
from maxagent.leaderboard.web.pages import LEADERS_SHOWN, Pages
from maxagent.leaderboard.web.rendering import SCRIPT, STYLE, policy_hash
from maxagent.leaderboard.web.table import Query
from maxagent.local_paths import PathHider
from maxagent.runs import DEFAULT_FOLDER, KernelRun, MigrationRun, Run, Store
from maxagent.runs.standings import Standing

_MOST_ROWS = 1000
_BEST_CANDIDATES = 40


def html_report(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> str:
    """One page that needs no other file: a run with its leading candidates, or a migration with all its files.

    It is for sharing, so it holds no local paths.
    """
    with Store(runs, create=False) as store:
        found = store.run(run)
        standings = store.standings.of(found.id)
        included = _candidates_to_include(store, found, standings)
        hide_paths = PathHider(_known_paths(store, found, standings))
        pages = Pages(store, included=frozenset(included), hide_paths=hide_paths)
        if isinstance(found, MigrationRun):
            overview = pages.migration(found, None)
        else:
            overview = pages.run(found, Query(), _MOST_ROWS)
        body = Markup("").join([*(pages.candidate(store.candidate(name)) for name in included), overview])
        policy = f"default-src 'none'; style-src {policy_hash(STYLE)}; script-src {policy_hash(SCRIPT)}; img-src data:"
        return pages.whole(found.subject, body, style=STYLE, script=SCRIPT, policy=policy)


def _candidates_to_include(store: Store, run: Run, standings: Sequence[Standing]) -> list[str]:
    """The ids of those that get a page of their own: the leaders' lineage, a failure of each cause, and the best."""
    trees = family_trees(standings, store.standings.leaders(run.id, LEADERS_SHOWN))
    wanted = [member for tree in trees for member in tree.members()]
    wanted += [group[0] for group in failures_by_cause(standings, store.standings.failure_sites(run.id))]
    wanted += Query().apply(standings)[:_BEST_CANDIDATES]
    return list(dict.fromkeys(standing.id for standing in wanted))


def _known_paths(store: Store, run: KernelRun | MigrationRun, standings: Sequence[Standing]) -> Iterator[str | Path]:
    """Texts that are one whole path, if they are a path at all. The note of a kernel that was given is its file."""
    yield from (store.folder, run.subject)
    if isinstance(run, MigrationRun) and (out := out_folder(run)):
        yield out
    yield from (setting for setting in run.settings.values() if isinstance(setting, str))
    yield from (standing.note for standing in standings if standing.parent is None)
