"""Running the original in the sandbox."""

import os
import re
import shutil
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE, HANG_FILE, TORCH_ENVIRONMENT, Case
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.observation import FileObservations

_SECONDS = 3600
_PRELOAD = ("maxagent.migration.worker.torch.preload",)


@dataclass(frozen=True)
class Examples:
    """`origin` is how to refer to the file in a message. A user's own examples must all run; found ones need not."""

    source: str
    origin: str
    is_users: bool = True


@dataclass(frozen=True)
class Recording:
    """`skipped` names files of which some top-level statement failed, with the first failure in each."""

    folder: Path
    cases: list[Case] = field(default_factory=list)
    observations: dict[str, FileObservations] = field(default_factory=dict)
    skipped: dict[str, RaisedError] = field(default_factory=dict)
    problem: str | None = None  # Why examples that maxagent found could not be run after all.
    libraries: list[str] = field(default_factory=list)  # Outside the project, those whose layers the examples built.
    fatal: dict[str, str] = field(default_factory=dict)  # The stages that PyTorch's process did not survive, and why.

    @property
    def notes(self) -> list[str]:
        return [f"Nothing was compared in {case.where_lost}." for case in self.cases if case.is_lost]


@dataclass(frozen=True)
class Focus:
    """By example, the submodules to examine alone. JAX could not build the examples in `unbuilt`."""

    paths: dict[int, list[str]]
    unbuilt: list[int]


def model_access(tree: SourceTree, folder: Path) -> tuple[tuple[Path, ...], dict[str, str]]:
    """With a library included, a child in `folder` may read the models on this machine, but not the Hub's token."""
    if not tree.included.packages:
        return (), {}
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser().resolve()
    for written, checkpoint in tree.included.checkpoints.items():
        if not (link := folder / written).exists() and ".." not in link.parts:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(checkpoint)
    # The Hub's client loads the system's public certificates even when it is offline.
    trusted = ssl.get_default_verify_paths()
    shared = (Path(one).resolve() for one in (cache, trusted.openssl_cafile, trusted.openssl_capath))
    readable = (*filter(Path.exists, shared), *tree.included.checkpoints.values())
    return readable, {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def torch_job(
    tree: SourceTree,
    entry: str,
    arguments: Mapping[str, Any],
    folder: Path,
    readable: tuple[Path, ...],
    limits: sandbox.Limits,
) -> sandbox.NamedJob:
    """For a child that runs the original."""
    models, settings = model_access(tree, folder)
    readable = (*readable, *models)
    return sandbox.NamedJob(entry, arguments, folder, readable, TORCH_ENVIRONMENT | settings, limits, _PRELOAD)


def record(
    tree: SourceTree,
    examples: Examples,
    folder: Path,
    focus: Focus | None = None,
    fatal: Mapping[str, str] | None = None,
) -> Recording:
    """`folder` is created, and keeps the arrays while the recording is used. Stages in `fatal` are left out."""
    root, fatal = staged(tree, folder.with_suffix(".source")), dict(fatal or {})
    arguments: dict[str, Any] = {"root": str(root), "package": tree.package, "libraries": tree.included.origins}
    arguments |= {"examples": examples.source, "fatal": fatal}
    arguments |= {"focus": focus and focus.paths, "unbuilt": focus.unbuilt if focus else []}
    limits = sandbox.Limits(seconds=_SECONDS, scratch_bytes=32 * 2**30)
    entry = "maxagent.migration.worker.torch.record:record"
    outcome = run_past_fatal_stages(lambda: torch_job(tree, entry, arguments, folder, (root,), limits), folder, fatal)
    if outcome.status != "ok" and (focus is not None or not examples.is_users):
        return Recording(folder, problem=f"under PyTorch the examples {outcome.problem}")
    if outcome.status != "ok":
        raise InputError(f"Under PyTorch, {examples.origin} {outcome.problem}. Use fewer and smaller examples.")
    report = outcome.result
    skipped = {path: RaisedError(**error) for path, error in report["skipped"].items()}
    cases = [Case(**case) for case in report.get("cases", ())]
    if focus is None and examples.is_users:
        _require_working(examples, report.get("error"), cases, skipped)
    observations = read_observations(report.get("observations", {}))
    libraries = report.get("libraries", [])
    return Recording(folder, cases, observations, skipped, report.get("error"), libraries, fatal)


def run_past_fatal_stages(job: Callable[[], sandbox.NamedJob], folder: Path, fatal: dict[str, str]) -> sandbox.Outcome:
    """Each child starts over in a new `folder`. The stage that one dies in joins `fatal`, for the next to skip."""
    while True:
        folder.mkdir()
        outcome = sandbox.run_named(job())
        if outcome.status not in ("memory", "crashed") or not outcome.stage or outcome.stage in fatal:
            return outcome
        fatal[outcome.stage] = how_it_ended(outcome, folder)
        shutil.rmtree(folder)


def how_it_ended(outcome: sandbox.Outcome, folder: Path) -> str:
    hang = folder / HANG_FILE
    return "hung" if hang.is_file() and hang.stat().st_size else outcome.problem


def read_observations(report: dict[str, Any]) -> dict[str, FileObservations]:
    return {
        path: FileObservations({tuple(place): frozenset(tags) for place, tags in seen["tags"]}, seen["unrun_lines"])
        for path, seen in report.items()
    }


def with_observations(recording: Recording, more: dict[str, FileObservations]) -> Recording:
    """From another run of the same source."""
    merged = dict(recording.observations)
    for path, seen in more.items():
        known = merged.get(path, seen)
        tags = seen.tags | {place: one | seen.tags.get(place, one) for place, one in known.tags.items()}
        merged[path] = FileObservations(tags, sorted(set(known.unrun_lines) & set(seen.unrun_lines)))
    return replace(recording, observations=merged)


def staged(tree: SourceTree, folder: Path) -> Path:
    """The folder that a child may read. A lone file may lie in the user's home, so it is copied out."""
    if not tree.is_one_file:
        return tree.root
    for path in tree.sources:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(tree.root / path, folder / path)
    return folder


def _require_working(examples: Examples, error: str | None, cases: list[Case], skipped: dict[str, RaisedError]) -> None:
    raising = (case for case in cases if case.error and not case.is_lost)
    failures = [f"example {case.example + 1} ({case.name}) raised {case.error}" for case in raising]
    problem = error or next(iter(failures), None) or (None if cases else "examples() yielded nothing")
    if problem:
        earlier = "".join(f" Before that, importing {path} raised {why}." for path, why in list(skipped.items())[:1])
        problem = problem.replace(EXAMPLES_FILE, examples.origin)
        if re.search("huggingface|offline mode|local cache", problem, re.IGNORECASE):
            earlier += " Examples run without a network: pass --include, and fetch the model first with `hf download`."
        raise InputError(f"{examples.origin} does not run under PyTorch: {problem}.{earlier} Fix it and migrate again.")
