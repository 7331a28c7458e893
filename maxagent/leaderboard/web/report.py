"""`maxagent leaderboard --html` as a function."""

import base64
import hashlib
from pathlib import Path

from markupsafe import Markup

from maxagent.leaderboard.web import digests
from maxagent.leaderboard.web.pages import LEAVES, STATIC, Pages
from maxagent.runs import DEFAULT_FOLDER, Store

_MOST_ROWS, _MOST_CANDIDATES = 1000, 40


def html_report(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> str:
    """One page that needs no other file: a run with its leading candidates, or a migration with all its files."""
    with Store(runs, create=False) as store:
        found = store.run(run, ("evolve", "check", "migrate"))
        standings = store.standings.of(found.id)
        family = digests.lineage(standings, store.standings.leaders(found.id, LEAVES))
        wanted = [
            *(branch.standing for branch in family),
            *(group[0] for group in digests.failures(standings)),
            *digests.Query().apply(standings)[:_MOST_CANDIDATES],
        ]
        included = list(dict.fromkeys(one.id for one in wanted))
        pages = Pages(store, included=frozenset(included))
        main = (
            pages.migration(found, None) if found.kind == "migrate" else pages.run(found, digests.Query(), _MOST_ROWS)
        )
        body = Markup("").join([*(pages.candidate(store.candidate(name)) for name in included), main])
        style, script = ((STATIC / name).read_text(encoding="utf-8") for name in ("style.css", "page.js"))
        policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:"
        return pages.whole(found.subject, body, style=Markup(style), script=Markup(script), policy=policy)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
