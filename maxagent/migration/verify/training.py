"""Verifying training: the user's command runs on both sides, from the same weights and batches, with dropout off."""

import math
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from maxagent import sandbox
from maxagent.migration.examples.recording import model_access, read_observations
from maxagent.migration.project.commands import prepare_command
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import TORCH_ENVIRONMENT
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.verify.comparison import ParityStatus
from maxagent.migration.worker.shared.training_run import FINAL, INITIAL

LOSS_TOLERANCE = 1e-3
# Of how far training moved the parameters. Adam turns rounding noise in a tiny gradient into a whole step.
PARAMETER_TOLERANCE = 0.05
_SECONDS = 1200


@dataclass(frozen=True)
class TrainingStatus:
    """`losses` has PyTorch's and JAX's for each backward pass."""

    status: ParityStatus
    reason: str
    loss_error: float | None = None
    parameter_error: float | None = None
    losses: list[list[float | None]] = field(default_factory=list)


@dataclass(frozen=True)
class TrainingRun:
    """PyTorch's run of `command`. With a `problem`, there is nothing to compare."""

    command: str
    folder: Path
    losses: list[float] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    observations: dict[str, FileObservations] = field(default_factory=dict)
    problem: str | None = None


def trains(tree: SourceTree) -> bool:
    return any(re.search(r"\.backward\(\s*(\)|retain_graph)", source) for source in tree.sources.values())


def _run(entry: str, tree: SourceTree, command: str, folder: Path, out: Path | None = None, **arguments: Any) -> Any:
    place = prepare_command(tree, command, folder, out)
    models, settings = model_access(tree, folder)
    words, environment = list(place.words), TORCH_ENVIRONMENT | settings
    while "=" in words[0] and words[1:]:
        name, _, environment[name] = words.pop(0).partition("=")
    rest = [word for place, word in enumerate(words[1:]) if place or word != "-u"]
    if (
        not Path(words[0]).name.startswith("python")
        or not rest
        or not (rest[0] == "-m" or (place.root / rest[0]).is_relative_to(place.root))
    ):
        return {"error": "the command is not `python SCRIPT` or `python -m MODULE`", "losses": []}
    readable = (*place.readable, *([Path(arguments["given"])] if out else []))
    arguments |= {"root": str(place.root), "words": rest}
    limits = sandbox.Limits(seconds=_SECONDS)
    outcome = sandbox.run_named(
        sandbox.NamedJob(
            f"maxagent.migration.worker.{entry}", arguments, folder, (*readable, *models), environment, limits
        )
    )
    return (
        outcome.result if outcome.status == "ok" else {"error": f"it {outcome.problem}", "losses": [], "is_lost": True}
    )


def run_original(tree: SourceTree, command: str, scratch: Path) -> TrainingRun:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    report = _run("torch.training:record", tree, command, folder)
    observations, losses = read_observations(report.get("observations", {})), report["losses"]
    problem = None
    if not losses or not report["signatures"]:
        problem = report["error"] or "the command took no step with a module"
    elif not all(map(math.isfinite, losses)):
        problem = "PyTorch's own loss is not finite"
    return TrainingRun(command, folder, losses, report.get("signatures", []), observations, problem)


def compare(tree: SourceTree, original: TrainingRun, out: Path, scratch: Path) -> TrainingStatus:
    if original.problem:
        return TrainingStatus("unverified", original.problem)
    folder, given = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    for file in original.folder.glob(f"{INITIAL}-*.npz"):
        (given / file.name).hardlink_to(file)
    arguments: dict[str, Any] = {"given": str(given), "signatures": original.signatures, "count": len(original.losses)}
    report = _run("jax.training:replay", tree, original.command, folder, out, **arguments)
    ours, theirs = np.array(report["losses"], float), np.array(original.losses)
    if len(ours) < len(theirs):
        reason = (
            f"under JAX it stopped after {len(ours)} of {len(theirs)} losses: {report['error'] or 'it ended early'}"
        )
        return TrainingStatus("unverified" if report.get("is_lost") else "unsupported", reason)
    errors = np.nan_to_num(
        np.abs(ours - theirs) / np.maximum(np.abs(theirs), 0.1 * np.abs(theirs).mean() + 1e-12), nan=1e9, posinf=1e9
    )
    drift = _parameter_error(original, folder)
    figures: Any = (
        float(errors.max()),
        drift,
        [
            [one, other if math.isfinite(other) else None]
            for one, other in zip(original.losses, report["losses"], strict=True)
        ],
    )
    if (first := int(np.argmax(errors > LOSS_TOLERANCE))) or errors[0] > LOSS_TOLERANCE:
        return TrainingStatus(
            "mismatch", f"loss {first + 1} is {ours[first]:.6g}, and PyTorch's is {theirs[first]:.6g}", *figures
        )
    if drift is None or drift > PARAMETER_TOLERANCE:
        how = (
            "are not those of PyTorch's model"
            if drift is None
            else f"end {drift:.0%} of their change away from PyTorch's"
        )
        return TrainingStatus("mismatch", f"the losses agree, but the parameters {how}", *figures)
    reason = (
        f"{len(ours)} losses match PyTorch's to {errors.max():.0e}, and the parameters to {drift:.0e} of their change"
    )
    return TrainingStatus("verified", reason, *figures)


def _parameter_error(original: TrainingRun, folder: Path) -> float | None:
    """None if a model or a parameter is missing."""
    apart = moved = 0.0
    try:
        for number in range(len(original.signatures)):
            start, end = (np.load(original.folder / f"{name}-{number}.npz") for name in (INITIAL, FINAL))
            ours = np.load(folder / f"{FINAL}-{number}.npz")
            for key in end:
                apart += float(np.square(ours[key] - end[key], dtype=float).sum())
                moved += float(np.square(end[key] - start[key], dtype=float).sum())
    except (OSError, KeyError, ValueError):
        return None
    return min(math.sqrt(apart / max(moved, 1e-30)), 1e9) if math.isfinite(apart) else 1e9
