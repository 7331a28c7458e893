"""What each page shows, gathered from the store and rendered."""

import dataclasses
import hashlib
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from markupsafe import Markup

from maxagent.judge import check_command
from maxagent.kernels.imports.record import for_reading
from maxagent.leaderboard.descriptions import describe_workload
from maxagent.leaderboard.web import charts, migrations, rendering
from maxagent.leaderboard.web.diffs import Hunk, side_by_side
from maxagent.leaderboard.web.failures import failures_by_cause
from maxagent.leaderboard.web.lineage import family_trees
from maxagent.leaderboard.web.table import Query
from maxagent.runs import DEFAULT_FOLDER, Candidate, KernelRun, MigrationRun, Run, SearchRun, Store
from maxagent.runs.ranking import Tier, beats_baseline
from maxagent.runs.standings import Standing

LEADERS_SHOWN = 8

_ROWS_PER_PAGE = 50
_MOST_RUNS = 200


@dataclass(frozen=True)
class Pages:
    """The pages of a server, or else of a report, which has only the `included` candidates and hides local paths."""

    store: Store
    is_served: bool = False
    included: frozenset[str] = frozenset()
    hide_paths: Callable[[str], str] = str

    def whole(self, title: str, body: Markup, **values: Any) -> str:
        """A whole HTML document around `body`, which one or more of the methods below gave."""
        return str(self._render("page", title=title, body=body, **values))

    def index(self) -> Markup:
        """The list of runs, under the best kernel for each task."""
        runs, standings = self.store.runs(), self.store.standings
        counts = standings.counts()
        winners = {run.id: standings.winner(run.id) for run in runs if run.id in counts}
        without_winner = [run for run, winner in winners.items() if winner is None]
        return self._render(
            "index",
            runs=runs[:_MOST_RUNS],
            total=len(runs),
            counts=counts,
            winners=winners,
            best=_best_of_each_task([run for run in runs if isinstance(run, KernelRun)], winners),
            rejected={run for run in without_winner if any(row.rejected_as for row in standings.of(run))},
            successors=migrations.successors(run for run in runs if isinstance(run, MigrationRun)),
        )

    def run(self, run: KernelRun, query: Query, rows_per_page: int = _ROWS_PER_PAGE) -> Markup:
        """A search or a check, with the page of its table that `query` asks for."""
        standings = self.store.standings.of(run.id)
        matching = query.apply(standings)
        last_page = max(math.ceil(len(matching) / rows_per_page), 1)
        query = dataclasses.replace(query, page=min(query.page, last_page))
        first_row = (query.page - 1) * rows_per_page
        leaders = self.store.standings.leaders(run.id, LEADERS_SHOWN)
        winner = self.store.candidate(leaders[0].id) if leaders else None
        gain = self.store.gain_over_seed(winner) if winner else None
        return self._render(
            "run",
            run=run,
            count=len(standings),
            query=query,
            rows=matching[first_row : first_row + rows_per_page],
            matching=len(matching),
            last_page=last_page,
            leader=leaders[0] if leaders else None,
            winner=winner,
            gain=gain,
            beats_baseline=beats_baseline(winner.result) if winner else None,
            export=self._export_command(run.id),
            progress=charts.progress(standings, winner.result if winner else None),
            roofline=charts.roofline(winner.result, gain) if winner else None,
            lineage=family_trees(standings, leaders),
            failures=failures_by_cause(standings, self.store.standings.failure_sites(run.id)),
            usage=self.store.calls.usage([run]),
            unpriced=self.store.calls.unpriced([run]),
        )

    def candidate(self, candidate: Candidate, against: str = "parent") -> Markup:
        """A candidate, with its changes from `against`, which is "parent", "seed" or another candidate's id."""
        standings, run = self.store.standings, self.store.kernel_run(candidate.run)
        winner = standings.winner(run.id)
        parent = self.store.candidate(candidate.parent) if candidate.parent else None
        ancestors = {"parent": candidate.parent, "seed": standings.seed_of(candidate.id).id if parent else None}
        # A report cannot ask for another diff, so it has both.
        compared_ids = [ancestors.get(against, against)] if self.is_served else dict.fromkeys(ancestors.values())
        compared = [self.store.candidate(name) if name else None for name in compared_ids]
        return self._render(
            "candidate",
            run=run,
            candidate=candidate,
            standing=standings.get(candidate.id),
            is_winner=winner is not None and winner.id == candidate.id,
            against=against,
            ancestors=ancestors,
            diffs=[(other, self._diff(_text_of(other), _text_of(candidate))) for other in compared],
            call=self.store.calls.that_wrote(candidate, parent) if candidate.model else None,
            reviews=standings.reviews(candidate.id),
            measurements=standings.measurements(candidate.id),
            reproduce=self._check_command(run, candidate) if "workload" in run.settings else None,
            export=self._export_command(candidate.id),
        )

    def migration(self, run: MigrationRun, path: str | None) -> Markup:
        """A migration. A report shows all its files, and a server one: `path`, or else the first that fails."""
        files = self.store.migrated_files(run)
        shown = list(files)
        if self.is_served:
            preferred = [path, *migrations.failing_files(run), *files]
            shown = [name for name in preferred if name in files][:1]
        return self._render(
            "migration",
            run=run,
            result=run.result or {},
            successor=migrations.successors(self.store.migration_runs()).get(run.id),
            edited=migrations.edited_since(run, files),
            files=list(files),
            shown={name: self._translation(run, name, *files[name]) for name in shown},
            usage=self.store.calls.usage([run]),
            unpriced=self.store.calls.unpriced([run]),
        )

    # The templates call the next three.

    def run_link(self, run: str, query: Query | None = None, **changes: Any) -> str:
        """The address of a run's page, for `query` with some of its fields changed."""
        if not self.is_served:
            return "#top"
        asked, defaults = vars(dataclasses.replace(query or Query(), **changes)), vars(Query())
        parameters = urlencode({name: value for name, value in asked.items() if value != defaults[name]})
        return f"/runs/{quote(run)}?{parameters}".removesuffix("?")

    def candidate_link(self, candidate: str) -> str | None:
        """The address of a candidate's page, unless this is a report that leaves it out."""
        if not self.is_served:
            return f"#candidate-{candidate}" if candidate in self.included else None
        return f"/candidates/{quote(candidate)}"

    def state(self, run: Run) -> str:
        if not isinstance(run, SearchRun) or run.result:
            return "finished"
        return "running" if self.store.is_claimed(run.id) else "stopped"

    def _render(self, template: str, **values: Any) -> Markup:
        return rendering.render(template, pages=self, hide_paths=self.hide_paths, **values)

    def _translation(self, run: MigrationRun, path: str, original: str, migrated: str) -> list[Hunk]:
        """A file before and after its migration, with the lines flagged that never ran or that a model wrote."""
        unrun, by_model = migrations.unrun_lines(run, path), migrations.model_written_lines(run, path, migrated)
        return self._diff(original, migrated, folds=False, unrun=unrun, by_model=by_model)

    def _diff(self, old: str, new: str, **options: Any) -> list[Hunk]:
        # Paths are hidden first, since highlighting would cut them into pieces.
        return side_by_side(self.hide_paths(old), self.hide_paths(new), **options)

    def _check_command(self, run: KernelRun, candidate: Candidate) -> str:
        # It names this store, since no other knows what reviewers and devices have said of the source.
        runs = ["--runs", str(self.store.folder)] if self.is_served and self.store.is_writable() else []
        return self._command([*shlex.split(check_command(run, candidate)), *runs])

    def _export_command(self, name: str) -> str:
        is_elsewhere = self.is_served and self.store.folder != Path(DEFAULT_FOLDER).resolve()
        runs = ["--runs", str(self.store.folder)] if is_elsewhere else []
        return self._command(["maxagent", "export", name, "-o", "exported", *runs])

    def _command(self, words: list[str]) -> str:
        """A command to copy. Those in a report work for whoever has the store in its usual place."""
        if not self.is_served:
            words = [self.hide_paths(word.replace(str(self.store.folder), DEFAULT_FOLDER)) for word in words]
        return shlex.join(words)


class _Task(NamedTuple):
    """What two winners must have in common for their times to compare."""

    workload: str
    target: str
    variant: str
    tier: Tier
    source_digest: bytes


def _best_of_each_task(
    runs: Sequence[KernelRun], winners: Mapping[str, Standing | None]
) -> list[tuple[KernelRun, Standing]]:
    best: dict[_Task, tuple[KernelRun, Standing]] = {}
    for run in runs:
        if (winner := winners.get(run.id)) is None:
            continue
        source = run.settings["workload"]["source"] if "workload" in run.settings else ""
        digest = hashlib.sha256(source.encode()).digest()
        task = _Task(run.subject, run.target, describe_workload(run), winner.tier, digest)
        if task not in best or winner.cost < best[task][1].cost:
            best[task] = run, winner
    return [best[task] for task in sorted(best)]


def _text_of(candidate: Candidate | None) -> str:
    return for_reading(candidate.source) if candidate else ""
