"""Replaying the recorded cases on the migrated code, and looking closer at those that fail."""

import importlib.metadata
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from maxagent import sandbox
from maxagent.migration.examples.recording import Examples, Focus, Recording, how_it_ended, model_access, record
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import Case, Replay
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.verify.comparison import Parity, compare_case
from maxagent.progress import Listener, Update, ignore

_SECONDS_PER_CASE = 800
_MOST_CHILDREN = 4
# Each program runs once or twice, so compiling it quickly matters more than running it quickly.
_QUICK_COMPILES = "--xla_backend_optimization_level=0"
# This halves the compile time again. An XLA that does not know a flag aborts, so it is kept to where it was tried.
_QUICK_COMPILES += " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith("0.10.")
# Every submodule is compared, and a kernel from `optimize` would hide those that it replaces.
_ENVIRONMENT = {"XLA_FLAGS": _QUICK_COMPILES, "FAST_KERNELS": "0"}
_PRELOAD = ("maxagent.migration.worker.jax.preload",)


@dataclass(frozen=True)
class CaseResult:
    case: Case
    parity: Parity
    skipped: dict[str, RaisedError]
    fatal_statements: dict[str, str] = field(default_factory=dict)  # Of the examples file: JAX did not survive them.


@dataclass(frozen=True)
class Verifier:
    """`jax_examples` is the migrated examples file, and `folder` is scratch space."""

    tree: SourceTree
    out: Path
    examples: Examples
    jax_examples: str
    folder: Path
    on_progress: Listener = ignore

    def verify(self, recording: Recording) -> list[CaseResult]:
        """Every example as a whole. Where one fails, its classes are also tried alone, to clear the sound ones."""
        case_results = self._replay(recording)
        verified = [result for result in case_results if result.parity.status == "verified"]
        cleared = {cls for result in verified for cls in _classes(result.case).values()}
        paths: dict[int, list[str]] = defaultdict(list)
        for result in case_results:
            case, culprit = result.case, f"{result.parity.first_divergence}."
            for path, cls in _classes(case).items() if result.parity.status != "verified" else ():
                if path in case.call_sites and (cls not in cleared or culprit.startswith(f"{path}.")):
                    paths[case.example].append(path)
                    cleared.add(cls)
        if paths:
            unbuilt = [result.case.example for result in case_results if result.parity.phase == "building"]
            focus = Focus(paths, [example for example in unbuilt if example in paths])
            case_results += self._replay(
                record(self.tree, self.examples, self.folder / "parts", focus, recording.fatal)
            )
        lost = (case for case in recording.cases if case.is_lost)
        return case_results + [
            CaseResult(case, Parity("unverified", f"it is in {case.where_lost}"), {}) for case in lost
        ]

    def _replay(self, recording: Recording) -> list[CaseResult]:
        cases = [case for case in recording.cases if not case.error]
        self.on_progress(Update(f"Comparing under JAX: {len(cases)} {'example' if len(cases) == 1 else 'examples'}"))
        children = max(1, min(sandbox.usable_cpus(), _MOST_CHILDREN, len(cases)))
        with ThreadPoolExecutor(children) as threads:
            shares = threads.map(lambda index: self._replay_share(recording, cases[index::children]), range(children))
            return sorted((one for share in shares for one in share), key=lambda one: one.case.number)

    def _replay_share(self, recording: Recording, cases: list[Case]) -> list[CaseResult]:
        """If the child dies, the stage that it was in takes the blame and a new child goes on."""
        case_results = []
        fatal: dict[str, str] = {}
        while cases:
            scratch = Path(tempfile.mkdtemp(dir=self.folder))
            arguments = {
                "root": str(self.out),
                "package": self.tree.package,
                "examples": self.jax_examples,
                "cases": [case.model_dump() for case in cases],
                "given": str(recording.folder),
                "lenient": list(recording.skipped),
                "fatal": fatal,
            }
            limits = sandbox.Limits(seconds=_SECONDS_PER_CASE * len(cases))
            models, settings = model_access(self.tree, scratch)
            readable = self.out, recording.folder / "given", *models
            entry = "maxagent.migration.worker.jax.replay:replay"
            job = sandbox.NamedJob(entry, arguments, scratch, readable, _ENVIRONMENT | settings, limits, _PRELOAD)
            outcome = sandbox.run_named(job)
            stages = {stage for case in cases for stage in (case.stage, case.precision_stage)}
            problem, has_blamed = how_it_ended(outcome, scratch), False
            while cases and (report := scratch / cases[0].replay_file).exists():
                case, replay = cases.pop(0), Replay.model_validate_json(report.read_text())
                parity = compare_case(case, replay, recording.folder, scratch)
                files = {file for lineage in case.classes.values() for file, _ in lineage}
                broken = files & replay.skipped.keys() - recording.skipped.keys()
                if broken and parity.status == "verified":
                    why = replay.skipped[min(broken)]
                    parity = Parity(
                        "unsupported",
                        f"it matches PyTorch, but importing its file raises {why}",
                        phase="importing",
                        raised=why,
                    )
                if outcome.status != "ok" and outcome.stage == case.precision_stage:
                    notes = [*parity.notes, f"it was not compared in bfloat16, where JAX {problem}"]
                    parity, has_blamed = replace(parity, notes=notes), True
                case_results.append(CaseResult(case, parity, {**recording.skipped, **replay.skipped}, fatal))
            if not cases or has_blamed:
                continue
            if outcome.stage and outcome.stage not in stages and outcome.stage not in fatal:
                fatal[outcome.stage] = problem
            else:
                case_results.append(CaseResult(cases.pop(0), Parity("unsupported", f"under JAX it {problem}"), {}))
        return case_results


def _classes(case: Case) -> dict[str, tuple[str, str]]:
    return {path: lineage[0] for path, lineage in case.classes.items()}
