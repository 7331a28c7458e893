"""What each page shows, gathered from the store and rendered."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import math
import shlex
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup

from maxagent.evidence import describe_evidence, time_source
from maxagent.judge.reproduction import check_command
from maxagent.leaderboard.terminal import diagnosis_rows
from maxagent.leaderboard.text import inert
from maxagent.leaderboard.web import charts, digests
from maxagent.leaderboard.web.diffs import side_by_side
from maxagent.runs import DEFAULT_FOLDER, Candidate, Run, Store
from maxagent.runs.standings import Standing

STATIC = Path(__file__).with_name("static")
ROWS_PER_PAGE, LEAVES, MOST_RUNS = 50, 8, 200


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["moment"] = lambda text: f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M} UTC"
    templates.filters["figure"] = lambda value: f"{value:,.0f}" if value >= 1e4 else f"{value:.4g}"
    templates.globals.update(charts=charts, describe=describe, diagnosis_rows=diagnosis_rows, filters=digests.FILTERS)
    templates.globals.update(describe_evidence=describe_evidence, time_source=time_source)
    return templates


def warm_up() -> None:
    """Compile the templates and the lexer, or the first pages would wait for that."""
    for name in _templates().list_templates():
        _templates().get_template(name)
    side_by_side("", "pass")


def describe(run: Run) -> str:
    """What sets a run's workload apart from others of its name."""
    workload = run.settings.get("workload", {})
    sizes = [f"{name}={size}" for name, size in workload.get("shape", {}).items()]
    return " ".join(filter(None, [*sizes, workload.get("dtype"), "with gradients" * bool(workload.get("grad"))]))


@dataclass(frozen=True)
class Pages:
    """A server has a `token`, which its forms send back. A report has none, and only the `included` candidates."""

    store: Store
    token: str | None = None
    included: frozenset[str] = frozenset()

    def run_link(self, run: str, query: digests.Query | None = None, **changes: Any) -> str:
        if self.token is None:
            return "#top"
        asked, usual = vars(dataclasses.replace(query or digests.Query(), **changes)), vars(digests.Query())
        return f"/runs/{quote(run)}?{urlencode({key: one for key, one in asked.items() if one != usual[key]})}".rstrip(
            "?"
        )

    def candidate_link(self, candidate: str) -> str | None:
        if self.token is None:
            return f"#candidate-{candidate}" if candidate in self.included else None
        return f"/candidates/{quote(candidate)}"

    def render(self, template: str, **values: Any) -> Markup:
        return Markup(_templates().get_template(f"{template}.html").render(pages=self, **values))

    def whole(self, title: str, body: Markup, **values: Any) -> str:
        return str(self.render("page", title=title, body=body, **values))

    def state(self, run: Run) -> str:
        if run.kind != "evolve" or run.result:
            return "finished"
        return "running" if self.store.is_claimed(run.id) else "stopped"

    def index(self) -> Markup:
        runs, counts = list(self.store.newest_first()), self.store.standings.counts()
        best: dict[tuple[Any, ...], tuple[Run, Standing]] = {}
        winners = {run.id: self.store.standings.winner(run.id) for run in runs if run.id in counts}
        for run in runs:
            if winner := winners.get(run.id):
                source = hashlib.sha256(run.settings.get("workload", {}).get("source", "").encode()).digest()
                task = run.subject, str(run.target), describe(run), max(winner.rank_key[0], 0), source
                if task not in best or winner.rank_key[1] < best[task][1].rank_key[1]:
                    best[task] = run, winner
        champions = [best[task] for task in sorted(best)]
        return self.render(
            "index", runs=runs[:MOST_RUNS], total=len(runs), counts=counts, winners=winners, best=champions
        )

    def run(self, run: Run, query: digests.Query, rows_per_page: int = ROWS_PER_PAGE) -> Markup:
        standings = self.store.standings.of(run.id)
        leaders, matching = self.store.standings.leaders(run.id, LEAVES), query.apply(standings)
        last_page = max(math.ceil(len(matching) / rows_per_page), 1)
        query = dataclasses.replace(query, page=min(query.page, last_page))
        winner = self.store.candidate(leaders[0].id) if leaders else None
        seed = self.store.standings.seed_of(leaders[0].id) if leaders else None
        results = {"winner": winner.result, "seed": self.store.candidate(seed.id).result} if winner and seed else {}
        if winner and (measurements := self.store.standings.measurements(winner.id)):
            results["on the device"] = measurements[-1].result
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
            seed=seed,
            export=winner and self._export_command(run.id),
            progress=charts.progress(standings, results.get("winner", {})),
            roofline=charts.roofline(results),
            lineage=digests.lineage(standings, leaders),
            failures=digests.failures(standings),
            usage=self.store.calls.usage([run]),
        )

    def candidate(self, candidate: Candidate, against: str = "parent") -> Markup:
        """`against` is `parent`, `seed` or a candidate's id."""
        standings, run = self.store.standings, self.store.run(candidate.run, ("evolve", "check"))
        standing, winner = standings.one(candidate.id), standings.winner(run.id)
        seed = standings.seed_of(candidate.id).id if candidate.parent else None
        others = {"parent": candidate.parent, "seed": seed}
        # A report cannot ask for another diff, so it has both.
        names = [others.get(against, against)] if self.token else dict.fromkeys(others.values())
        rivals = [self.store.candidate(name) if name else None for name in names]
        return self.render(
            "candidate",
            run=run,
            candidate=candidate,
            standing=standing,
            is_winner=bool(winner and winner.id == candidate.id),
            against=against,
            others=others,
            diffs=[(one, side_by_side(one.source if one else "", candidate.source)) for one in rivals],
            call=self.store.calls.quoting(run, candidate.note) if " by " in candidate.operator else None,
            reviews=standings.reviews(candidate.id),
            measurements=standings.measurements(candidate.id),
            reproduce=check_command(run, candidate) if "workload" in run.settings else None,
            export=self._export_command(candidate.id),
        )

    def migration(self, run: Run, path: str | None) -> Markup:
        """A server shows one file, by default the first, and a report all of them."""
        files, result = self.store.migrated_files(run), run.result or {}
        shown = {}
        for name in list(files) if self.token is None else [path] if path in files else list(files)[:1]:
            original, migrated = files[name]
            written = [one["function"] for one in result.get("repairs", []) if one["file"] == name]
            unrun = set(result.get("unrun_lines", {}).get(name, ()))
            shown[name] = side_by_side(
                original, migrated, folds=False, unrun=unrun, by_model=_lines_of(written, migrated)
            )
        return self.render(
            "migration", run=run, result=result, files=list(files), shown=shown, usage=self.store.calls.usage([run])
        )

    def _export_command(self, name: str) -> str:
        elsewhere = ["--runs", str(self.store.folder)] * (self.store.folder != Path(DEFAULT_FOLDER).resolve())
        return shlex.join(["maxagent", "export", name, "-o", "exported", *elsewhere])


def _lines_of(functions: list[str], source: str) -> set[int]:
    """`functions` have names such as `Block.__call__`."""
    lines: set[int] = set()

    def visit(node: ast.AST, prefix: str) -> None:
        for child in ast.iter_child_nodes(node):
            is_named = isinstance(child, ast.FunctionDef | ast.ClassDef)
            name = prefix + getattr(child, "name", "")
            if isinstance(child, ast.FunctionDef) and name in functions:
                lines.update(range(child.lineno, (child.end_lineno or 0) + 1))
            elif isinstance(child, ast.stmt):
                visit(child, f"{name}." if is_named else prefix)

    with contextlib.suppress(SyntaxError, ValueError):
        visit(ast.parse(source) if functions else ast.Pass(), "")
    return lines
