"""What each page shows, gathered from the store and rendered."""

import dataclasses
import hashlib
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from markupsafe import Markup

from maxagent.judge import check_command
from maxagent.leaderboard.web import charts, digests, migrations, rendering
from maxagent.leaderboard.web.diffs import Hunk, side_by_side
from maxagent.runs import DEFAULT_FOLDER, Candidate, KernelRun, MigrationRun, Run, SearchRun, Store
from maxagent.runs.ranking import beats_baseline
from maxagent.runs.standings import Standing

ROWS_PER_PAGE, LEAVES, MOST_RUNS = 50, 8, 200
_FAILING = "mismatch", "unsupported"


@dataclass(frozen=True)
class Pages:
    """Those of a server, or else of a report, which has only the `included` candidates and hides local paths."""

    store: Store
    is_served: bool = False
    included: frozenset[str] = frozenset()
    hide_paths: Callable[[str], str] = str

    def run_link(self, run: str, query: digests.Query | None = None, **changes: Any) -> str:
        if not self.is_served:
            return "#top"
        asked, usual = vars(dataclasses.replace(query or digests.Query(), **changes)), vars(digests.Query())
        unusual = urlencode({key: value for key, value in asked.items() if value != usual[key]})
        return f"/runs/{quote(run)}?{unusual}".removesuffix("?")

    def candidate_link(self, candidate: str) -> str | None:
        if not self.is_served:
            return f"#candidate-{candidate}" if candidate in self.included else None
        return f"/candidates/{quote(candidate)}"

    def render(self, template: str, **values: Any) -> Markup:
        return rendering.render(template, pages=self, hide_paths=self.hide_paths, **values)

    def whole(self, title: str, body: Markup, **values: Any) -> str:
        return str(self.render("page", title=title, body=body, **values))

    def state(self, run: Run) -> str:
        if not isinstance(run, SearchRun) or run.result:
            return "finished"
        return "running" if self.store.is_claimed(run.id) else "stopped"

    def index(self) -> Markup:
        runs, counts = list(self.store.runs()), self.store.standings.counts()
        best: dict[tuple[Any, ...], tuple[Run, Standing]] = {}
        winners = {run.id: self.store.standings.winner(run.id) for run in runs if run.id in counts}
        for run in runs:
            if isinstance(run, KernelRun) and (winner := winners.get(run.id)):
                source = hashlib.sha256(run.settings.get("workload", {}).get("source", "").encode()).digest()
                task = run.subject, str(run.target), digests.describe(run), winner.kind, source
                if task not in best or winner.cost < best[task][1].cost:
                    best[task] = run, winner
        without_winner = [run for run, winner in winners.items() if winner is None]
        rejected = {run for run in without_winner if any(row.rejected_as for row in self.store.standings.of(run))}
        champions = [best[task] for task in sorted(best)]
        return self.render(
            "index",
            runs=runs[:MOST_RUNS],
            total=len(runs),
            counts=counts,
            winners=winners,
            best=champions,
            rejected=rejected,
            successors=migrations.successors(run for run in runs if isinstance(run, MigrationRun)),
        )

    def run(self, run: Run, query: digests.Query, rows_per_page: int = ROWS_PER_PAGE) -> Markup:
        standings = self.store.standings.of(run.id)
        leaders, matching = self.store.standings.leaders(run.id, LEAVES), query.apply(standings)
        last_page = max(math.ceil(len(matching) / rows_per_page), 1)
        query = dataclasses.replace(query, page=min(query.page, last_page))
        winner = self.store.candidate(leaders[0].id) if leaders else None
        gain = self.store.gain_over_seed(winner) if winner else None
        return self.render(
            "run",
            run=run,
            count=len(standings),
            query=query,
            rows=matching[(query.page - 1) * rows_per_page :][:rows_per_page],
            matching=len(matching),
            last_page=last_page,
            leader=leaders[0] if leaders else None,
            winner=winner,
            gain=gain,
            beats_baseline=beats_baseline(winner.result) if winner else None,
            export=winner and self._export_command(run.id),
            progress=charts.progress(standings, winner.result if winner else {}),
            roofline=charts.roofline(winner.result, gain) if winner else None,
            lineage=digests.lineage(standings, leaders),
            failures=digests.failures(standings),
            usage=self.store.calls.usage([run]),
            unpriced=self.store.calls.unpriced([run]),
        )

    def candidate(self, candidate: Candidate, against: str = "parent") -> Markup:
        """`against` is `parent`, `seed` or a candidate's id."""
        standings, run = self.store.standings, self.store.kernel_run(candidate.run)
        standing, winner = standings.get(candidate.id), standings.winner(run.id)
        seed = standings.seed_of(candidate.id).id if candidate.parent else None
        parent = self.store.candidate(candidate.parent) if candidate.parent else None
        others = {"parent": candidate.parent, "seed": seed}
        # A report cannot ask for another diff, so it has both.
        names = [others.get(against, against)] if self.is_served else dict.fromkeys(others.values())
        rivals = [self.store.candidate(name) if name else None for name in names]
        return self.render(
            "candidate",
            run=run,
            candidate=candidate,
            standing=standing,
            is_winner=bool(winner and winner.id == candidate.id),
            against=against,
            others=others,
            diffs=[(one, self._diff(one.source if one else "", candidate.source)) for one in rivals],
            call=self.store.calls.that_wrote(candidate, parent) if " by " in candidate.operator else None,
            reviews=standings.reviews(candidate.id),
            measurements=standings.measurements(candidate.id),
            reproduce=self._check_command(run, candidate) if "workload" in run.settings else None,
            export=self._export_command(candidate.id),
        )

    def migration(self, run: MigrationRun, path: str | None) -> Markup:
        """A server shows one file, by default that of the first module which fails, and a report all of them."""
        files = self.store.migrated_files(run)
        result: Any = run.result or {}
        names = list(files)
        if self.is_served:
            failing = [module["file"] for module in result.get("modules", ()) if module["status"] in _FAILING]
            names = [name for name in (path, *failing, *files) if name in files][:1]
        return self.render(
            "migration",
            run=run,
            result=result,
            successor=migrations.successors(self.store.migration_runs()).get(run.id),
            edited=migrations.edited_since(run, files),
            files=list(files),
            shown={name: self._translation(name, *files[name], result) for name in names},
            usage=self.store.calls.usage([run]),
            unpriced=self.store.calls.unpriced([run]),
        )

    def _translation(self, path: str, original: str, migrated: str, result: dict[str, Any]) -> list[Hunk]:
        written = [repair["function"] for repair in result.get("repairs", ()) if repair["file"] == path]
        unrun = set(result.get("unrun_lines", {}).get(path, ()))
        return self._diff(original, migrated, folds=False, unrun=unrun, by_model=migrations.lines_of(written, migrated))

    def _diff(self, old: str, new: str, **options: Any) -> list[Hunk]:
        """Paths are hidden first, since highlighting would cut them into pieces."""
        return side_by_side(self.hide_paths(old), self.hide_paths(new), **options)

    def _check_command(self, run: KernelRun, candidate: Candidate) -> str:
        """It names this store, since no other knows what reviewers and devices have said of the source."""
        runs = ["--runs", str(self.store.folder)] if self.is_served and self.store.is_writable() else []
        return self._command([*shlex.split(check_command(run, candidate)), *runs])

    def _export_command(self, name: str) -> str:
        is_elsewhere = self.is_served and self.store.folder != Path(DEFAULT_FOLDER).resolve()
        runs = ["--runs", str(self.store.folder)] if is_elsewhere else []
        return self._command(["maxagent", "export", name, "-o", "exported", *runs])

    def _command(self, words: list[str]) -> str:
        """A report's commands work for whoever has the store in its usual place."""
        if not self.is_served:
            words = [self.hide_paths(word.replace(str(self.store.folder), DEFAULT_FOLDER)) for word in words]
        return shlex.join(words)
