"""Replaying the recorded cases on the migrated code, and looking closer at those that fail."""

import functools
import importlib.metadata
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from maxagent import sandbox
from maxagent.migration import entries
from maxagent.migration.examples.jobs import how_it_ended, project_job
from maxagent.migration.examples.recording import Examples, Recording, record
from maxagent.migration.project.edits import Edits
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.axes import MeshSizes, ParameterAxes, mesh_text
from maxagent.migration.protocol.calls import Focus, ReplayRequest
from maxagent.migration.protocol.cases import GIVEN_FOLDER, Case, CaseReplay
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.stages import FatalStages
from maxagent.migration.verify.comparison import Parity, compare_case
from maxagent.progress import Listener, Update, ignore

_SECONDS_PER_CASE = 800
_MOST_CHILDREN = 4


@dataclass(frozen=True)
class CaseResult:
    """A recorded case, and how the migrated code did on it."""

    case: Case
    parity: Parity
    skipped: dict[str, RaisedError] = field(
        default_factory=dict
    )  # Each file's first top-level failure, on either side.
    fatal_statements: FatalStages = field(default_factory=dict)  # Those of the examples file that JAX did not survive.
    replay: CaseReplay | None = None  # None if the child died in it, or if it needed no replay.
    folder: Path | None = None  # Where the child left its results.
    axes: ParameterAxes = field(default_factory=dict)  # The logical axes that were inferred.


def outermost(results: Sequence[CaseResult]) -> list[CaseResult]:
    """The modules' results, without those whose class is a part of another class's model among them."""
    results = [result for result in results if not result.case.function]
    parts = {
        lineage[0]
        for result in results
        for path, lineage in result.case.classes.items()
        if path and lineage != result.case.classes.get("")
    }
    kept = [result for result in results if parts.isdisjoint(result.case.classes.get("", ())[:1])]
    return kept or list(results)  # Classes may be parts of each other.


@dataclass(frozen=True)
class Verifier:
    """Checks the migrated project in `out` against recordings of the original."""

    tree: SourceTree
    out: Path
    examples: Examples
    jax_examples: str  # The source of the migrated examples file.
    folder: Path  # Scratch space.
    on_progress: Listener = ignore
    mesh: MeshSizes | None = None  # That of simulated devices over which to shard the models.
    edits: Edits = field(default_factory=Edits)  # The user's, which any other version of the code is checked with.

    def verify(self, recording: Recording, known: Sequence[CaseResult] = ()) -> list[CaseResult]:
        """Check every example as a whole, but for those `known`. Where one fails, its classes are also tried alone."""
        known_numbers = {result.case.number for result in known}
        if known:
            self.on_progress(
                Update(f"Unchanged since they were verified: {len(known)} of {len(recording.cases)} examples")
            )
        results = self.replay(recording, [case for case in recording.cases if case.number not in known_numbers])
        results = sorted([*known, *results], key=lambda result: result.case.number)
        if focus := _parts_to_try_alone(results):
            parts = record(self.tree, self.examples, self.folder / "parts", focus, recording.fatal)
            results += self.replay(parts, parts.cases)
        reasons = ((case, _why_not_replayed(case)) for case in recording.cases)
        return results + [CaseResult(case, Parity("unverified", reason)) for case, reason in reasons if reason]

    def replay(self, recording: Recording, cases: Sequence[Case]) -> list[CaseResult]:
        """Share the cases that ran under PyTorch among a few children."""
        cases = [case for case in cases if not (case.error or case.incomparable)]
        if not cases:
            return []
        noun = "example" if len(cases) == 1 else "examples"
        where = f"on the mesh {mesh_text(self.mesh)}" if self.mesh else "under JAX"
        self.on_progress(Update(f"Comparing {where}: {len(cases)} {noun}"))
        children = max(1, min(sandbox.usable_cpus(), _MOST_CHILDREN, len(cases)))
        shares = [cases[index::children] for index in range(children)]
        replay_share = functools.partial(self._replay_share, recording)
        with ThreadPoolExecutor(children) as threads:
            results = [result for share in threads.map(replay_share, shares) for result in share]
        return sorted(results, key=lambda result: result.case.number)

    def _replay_share(self, recording: Recording, cases: Sequence[Case]) -> list[CaseResult]:
        """Replay the cases in one child. If it dies, the stage that it was in is blamed, and a new child goes on."""
        results: list[CaseResult] = []
        pending = list(cases)
        fatal_statements: FatalStages = {}
        while pending:
            scratch = Path(tempfile.mkdtemp(dir=self.folder))
            outcome = self._run_child(recording, pending, fatal_statements, scratch)
            ending = how_it_ended(outcome, scratch)
            case_stages = {stage for case in pending for stage in (case.stage, case.precision_stage, case.axes_stage)}

            died_after_trials = False
            while pending and (scratch / pending[0].replay_file).exists():
                case = pending.pop(0)
                replay = CaseReplay.model_validate_json((scratch / case.replay_file).read_text())
                parity = _parity_of(case, replay, recording, scratch)
                fatal_stage = outcome.stage if outcome.status != "ok" else None
                died_after_trials |= fatal_stage in (case.precision_stage, case.axes_stage)
                if fatal_stage == case.precision_stage:
                    note = f"it was not compared in bfloat16, where JAX {ending}"
                    parity = replace(parity, notes=[*parity.notes, note])
                skipped, axes = recording.skipped | replay.skipped, _read_axes(scratch / case.axes_file)
                results.append(CaseResult(case, parity, skipped, fatal_statements, replay, scratch, axes))
            if not pending or died_after_trials:
                continue

            died_in_examples_file = bool(outcome.stage) and outcome.stage not in case_stages
            if died_in_examples_file and outcome.stage not in fatal_statements:
                fatal_statements[outcome.stage] = ending
            else:
                results.append(CaseResult(pending.pop(0), Parity("unsupported", f"under JAX it {ending}")))
        return results

    def _run_child(
        self, recording: Recording, cases: list[Case], fatal: FatalStages, scratch: Path
    ) -> sandbox.Outcome[None]:
        lenient = list(recording.skipped)
        request = ReplayRequest(
            self.out, self.tree.package, self.jax_examples, cases, recording.folder, lenient, fatal, self.mesh
        )
        readable = [self.out, recording.folder / GIVEN_FOLDER]
        limits = sandbox.Limits(seconds=_SECONDS_PER_CASE * len(cases))
        job = project_job(self.tree, scratch, readable, limits, _jax_environment())
        return sandbox.run(entries.replay_cases, request, job)


def _why_not_replayed(case: Case) -> str | None:
    """For a case that the report mentions all the same. A module's found example that fails is only a bad guess."""
    if case.is_lost:
        return f"it is in {case.where_lost}"
    if case.function and case.error:
        return f"under PyTorch, example {case.example + 1} raised {case.error}"
    return case.incomparable


def _jax_environment() -> dict[str, str]:
    # Each program runs once or twice, so compiling it quickly matters more than running it quickly.
    flags = ["--xla_backend_optimization_level=0"]
    # These halve the compile time again. An XLA that does not know a flag aborts, so they stay where they were tried.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    # Every submodule is compared, and a kernel from `optimize` would hide those that it replaces.
    return {"XLA_FLAGS": " ".join(flags), "FAST_KERNELS": "0"}


def _read_axes(file: Path) -> ParameterAxes:
    """The axes that a child inferred. A model without them is sharded by the default rule."""
    try:
        return TypeAdapter(ParameterAxes).validate_json(file.read_bytes())
    except (OSError, ValueError):
        return {}


def _parity_of(case: Case, replay: CaseReplay, recording: Recording, actual_folder: Path) -> Parity:
    """A match does not count if the migration has broken the import of one of the case's files."""
    parity = compare_case(case, replay, recording.folder, actual_folder)
    broken_files = (case.defining_files & replay.skipped.keys()) - recording.skipped.keys()
    if parity.status != "verified" or not broken_files:
        return parity
    error = replay.skipped[min(broken_files)]
    return Parity("unsupported", f"it matches PyTorch, but importing its file raises {error}", "importing", error)


def _parts_to_try_alone(results: Sequence[CaseResult]) -> Focus | None:
    """Of the examples that failed: one submodule of each class in doubt, and all that hold the first divergence.

    A function shows too little of a module that it calls, so one that no example of its own covers is tried too.
    """
    verified = [result for result in results if result.parity.status == "verified" and not result.case.function]
    failed = [result for result in results if result.parity.status != "verified"]
    functions = [result for result in results if result.parity.status == "verified" and result.case.function]
    covered = {lineage[0] for result in verified for lineage in result.case.classes.values()}
    own_examples = {result.case.classes[""][0] for result in results if "" in result.case.classes}
    paths: dict[int, list[str]] = defaultdict(list)
    for result in (*failed, *functions):
        for path, lineage in result.case.classes.items():
            was_called = path in result.case.call_sites
            is_suspect = lineage[0] not in covered or _lies_in(result.parity.first_divergence, path)
            if was_called and is_suspect and not (result.case.function and lineage[0] in own_examples):
                paths[result.case.example].append(path)
                covered.add(lineage[0])
    if not paths:
        return None
    unbuilt = [result.case.example for result in failed if result.parity.phase == "building"]
    sound = [result.case.example for result in functions]
    return Focus(dict(paths), [example for example in unbuilt if example in paths], sound)


def _lies_in(submodule: str | None, path: str) -> bool:
    """Whether `submodule` is the one at `path`, or a part of it."""
    return submodule is not None and f"{submodule}.".startswith(f"{path}.")
