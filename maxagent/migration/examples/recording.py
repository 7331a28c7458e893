"""Recording what the original does on its examples, in a child that runs it under PyTorch."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration import entries
from maxagent.migration.examples.jobs import project_job, readable_root, run_past_fatal_stages
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.calls import Focus, RecordReply, RecordRequest
from maxagent.migration.protocol.cases import EXAMPLES_FILE, Case
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.protocol.stages import FatalStages

_SECONDS = 3600
_SCRATCH_BYTES = 32 * 2**30


@dataclass(frozen=True)
class ProposedExamples:
    """Examples from one answer of a model."""

    model: str
    examples: list[str]


@dataclass(frozen=True)
class Examples:
    """An examples file: Python whose `examples()` yields `(module or function, args, kwargs)`."""

    source: str
    origin: str  # How a message refers to the file.
    is_users: bool = True  # A user's own examples must all run. Those that maxagent found need not.
    proposals: tuple[ProposedExamples, ...] = ()  # Those in `source` that a model wrote.


@dataclass(frozen=True)
class Recording:
    """What PyTorch computed on the examples, and what running them showed about the source."""

    folder: Path  # It holds the cases' arrays.
    cases: list[Case] = field(default_factory=list)
    observations: dict[str, FileObservations] = field(default_factory=dict)
    skipped: dict[str, RaisedError] = field(default_factory=dict)  # Each file's first top-level failure.
    problem: str | None = None  # Why examples that maxagent found could not be run after all.
    libraries: list[str] = field(default_factory=list)  # Outside the project, those whose layers the examples built.
    fatal: FatalStages = field(default_factory=dict)  # What PyTorch's process did not survive.

    @property
    def notes(self) -> list[str]:
        """A sentence for the report on each example that PyTorch did not survive."""
        return [f"Nothing was compared in {case.where_lost}." for case in self.cases if case.is_lost]


def record(
    tree: SourceTree,
    examples: Examples,
    folder: Path,
    focus: Focus | None = None,
    known_fatal: FatalStages | None = None,
) -> Recording:
    """Run the examples under PyTorch, or with a `focus` some of their submodules.

    `folder` is created, and must stay while the recording is used. Raises `InputError` if a user's examples fail.
    """
    root = readable_root(tree, folder.with_suffix(".source"))
    limits = sandbox.Limits(seconds=_SECONDS, scratch_bytes=_SCRATCH_BYTES)

    def run_child(fatal: FatalStages) -> sandbox.Outcome[RecordReply]:
        request = RecordRequest(root, tree.package, examples.source, focus, tree.included.origins, fatal)
        return sandbox.run(entries.record_examples, request, project_job(tree, folder, [root], limits))

    outcome, fatal = run_past_fatal_stages(run_child, folder, known_fatal or {})
    must_work = examples.is_users and focus is None
    if outcome.status != "ok":
        if must_work:
            raise InputError(f"Under PyTorch, {examples.origin} {outcome.problem}. Use fewer and smaller examples.")
        return Recording(folder, problem=f"under PyTorch the examples {outcome.problem}")
    reply = outcome.reply
    if must_work:
        _require_working(examples, reply)
    problem = str(reply.error) if reply.error else None
    return Recording(folder, reply.cases, reply.observations, reply.skipped, problem, reply.libraries, fatal)


def with_observations(recording: Recording, more: dict[str, FileObservations]) -> Recording:
    """The recording, with what another run of the same source has shown."""
    merged = dict(recording.observations)
    for path, observations in more.items():
        merged[path] = merged.get(path, observations).joined_with(observations)
    return replace(recording, observations=merged)


def _require_working(examples: Examples, reply: RecordReply) -> None:
    problem = _first_problem(reply)
    if problem is None:
        return
    problem = problem.replace(EXAMPLES_FILE, examples.origin)
    sentences = [f"{examples.origin} does not run under PyTorch: {problem}."]
    if reply.skipped:
        path, error = next(iter(reply.skipped.items()))
        sentences.append(f"Before that, importing {path} raised {error}.")
    if _is_failed_download(problem):
        sentences.append(
            "Examples run without a network: pass --include, and fetch the model first with `hf download`."
        )
    raise InputError(" ".join([*sentences, "Fix it and migrate again."]))


def _first_problem(reply: RecordReply) -> str | None:
    if reply.error:
        return str(reply.error)
    for case in reply.cases:
        if case.error and not case.is_lost:
            return f"example {case.example + 1} ({case.name}) raised {case.error}"
    return None if reply.cases else "examples() yielded nothing"


def _is_failed_download(message: str) -> bool:
    """Libraries pass the Hub's errors on as a plain `OSError` or `RuntimeError`, so only their words tell."""
    return re.search("huggingface|offline mode|local cache", message, re.IGNORECASE) is not None
