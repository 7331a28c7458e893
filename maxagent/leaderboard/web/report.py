"""`maxagent leaderboard --html` as a function."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from markupsafe import Markup

from maxagent.leaderboard.web import digests
from maxagent.leaderboard.web.pages import LEAVES, Pages
from maxagent.leaderboard.web.rendering import SCRIPT, STYLE, policy_hash
from maxagent.local_paths import PathHider
from maxagent.runs import DEFAULT_FOLDER, KernelRun, MigrationRun, Store
from maxagent.runs.standings import Standing

_MOST_ROWS, _MOST_CANDIDATES = 1000, 40


def html_report(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> str:
    """One page that needs no other file: a run with its leading candidates, or a migration with all its files.

    It is for sharing, so it holds no local paths.
    """
    with Store(runs, create=False) as store:
        found = store.run(run)
        standings = store.standings.of(found.id)
        family = digests.lineage(standings, store.standings.leaders(found.id, LEAVES))
        wanted = [
            *(member for root in family for member in root.members()),
            *(group[0] for group in digests.failures(standings)),
            *digests.Query().apply(standings)[:_MOST_CANDIDATES],
        ]
        included = list(dict.fromkeys(one.id for one in wanted))
        hide_paths = PathHider(_known_paths(store, found, standings))
        pages = Pages(store, included=frozenset(included), hide_paths=hide_paths)
        main = (
            pages.migration(found, None)
            if isinstance(found, MigrationRun)
            else pages.run(found, digests.Query(), _MOST_ROWS)
        )
        body = Markup("").join([*(pages.candidate(store.candidate(name)) for name in included), main])
        policy = f"default-src 'none'; style-src {policy_hash(STYLE)}; script-src {policy_hash(SCRIPT)}; img-src data:"
        return pages.whole(found.subject, body, style=STYLE, script=SCRIPT, policy=policy)


def _known_paths(store: Store, run: KernelRun | MigrationRun, standings: Sequence[Standing]) -> Iterator[str | Path]:
    """Texts that are one whole path, if they are a path at all. The note of a kernel that was given is its file."""
    yield from (store.folder, run.subject)
    if isinstance(run, MigrationRun) and run.result:
        yield run.result.get("out", "")
    yield from (setting for setting in run.settings.values() if isinstance(setting, str))
    yield from (standing.note for standing in standings if standing.parent is None)
