"""Verifying training: the user's command runs on both sides, from the same weights and batches, with dropout off."""

import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from maxagent import sandbox
from maxagent.migration import entries
from maxagent.migration.examples.jobs import project_job, split_variables
from maxagent.migration.project.commands import prepare_command
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.calls import (
    TrainMigratedRequest,
    TrainOriginalRequest,
    final_weights_file,
    initial_weights_file,
)
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.verify.comparison import ParityStatus

LOSS_TOLERANCE = 1e-3
# Of how far training moved the parameters. Adam turns rounding noise in a tiny gradient into a whole step.
PARAMETER_TOLERANCE = 0.05
_SECONDS = 1200
_LARGEST_ERROR = 1e9  # It stands for an infinity or a NaN, which JSON cannot hold.
_NOT_PYTHON = "the command is not `python SCRIPT` or `python -m MODULE`"


@dataclass(frozen=True)
class TrainingStatus:
    """Whether the migrated script trains as the original does."""

    status: ParityStatus
    reason: str
    loss_error: float | None = None
    parameter_error: float | None = None
    losses: list[list[float | None]] = field(default_factory=list)  # PyTorch's and JAX's, for each backward pass.


@dataclass(frozen=True)
class TrainingRun:
    """PyTorch's run of the first steps of `command`. With a `problem`, there is nothing to compare."""

    command: str
    folder: Path  # It holds each model's initial and final weights.
    losses: list[float] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)  # By these, JAX's models are matched to PyTorch's.
    observations: dict[str, FileObservations] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class _Script:
    """A Python command that is ready to run in `root`, a copy of the source."""

    root: Path
    arguments: list[str]  # The words after `python`.
    job: sandbox.Job


def trains(tree: SourceTree) -> bool:
    """Whether the source takes a backward pass from a loss."""
    return any(re.search(r"\.backward\(\s*(\)|retain_graph)", source) for source in tree.sources.values())


def run_original(tree: SourceTree, command: str, scratch: Path) -> TrainingRun:
    """Run the first steps of `command` under PyTorch."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    script = _prepare_script(tree, command, folder)
    if script is None:
        return TrainingRun(command, folder, problem=_NOT_PYTHON)
    outcome = sandbox.run(entries.train_original, TrainOriginalRequest(script.root, script.arguments), script.job)
    if outcome.status != "ok":
        return TrainingRun(command, folder, problem=f"it {outcome.problem}")
    reply, problem = outcome.reply, None
    if not reply.losses or not reply.signatures:
        problem = str(reply.error or "the command took no step with a module")
    elif not all(map(math.isfinite, reply.losses)):
        problem = "PyTorch's own loss is not finite"
    return TrainingRun(command, folder, reply.losses, reply.signatures, reply.observations, problem)


def compare(tree: SourceTree, original: TrainingRun, out: Path, scratch: Path) -> TrainingStatus:
    """Run the same steps on the migrated code in `out`, and compare the losses and the final parameters."""
    if original.problem:
        return TrainingStatus("unverified", original.problem)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    script = _prepare_script(tree, original.command, folder, out)
    if script is None:
        return _stopped_early("unsupported", original, 0, _NOT_PYTHON)
    weights = _initial_weights_alone(original, scratch)
    request = TrainMigratedRequest(script.root, script.arguments, weights, original.signatures, len(original.losses))
    job = replace(script.job, readable=(*script.job.readable, weights))
    outcome = sandbox.run(entries.train_migrated, request, job)
    if outcome.status != "ok":
        return _stopped_early("unverified", original, 0, f"it {outcome.problem}")
    reply = outcome.reply
    if len(reply.losses) < len(original.losses):
        return _stopped_early("unsupported", original, len(reply.losses), str(reply.error or "it ended early"))
    return _status_of(original.losses, reply.losses, _parameter_error(original, folder))


def _prepare_script(tree: SourceTree, command: str, folder: Path, out: Path | None = None) -> _Script | None:
    """Copy the source, or the migrated code in `out`, into `folder`. None unless the command runs it with Python."""
    prepared = prepare_command(tree, command, folder, out)
    variables, (program, *arguments) = split_variables(prepared.words)
    if arguments[:1] == ["-u"]:
        del arguments[0]
    if not Path(program).name.startswith("python") or not arguments:
        return None
    if arguments[0] != "-m" and not (prepared.root / arguments[0]).is_relative_to(prepared.root):
        return None
    job = project_job(tree, folder, prepared.readable, sandbox.Limits(seconds=_SECONDS))
    return _Script(prepared.root, arguments, replace(job, environment={**job.environment, **variables}))


def _initial_weights_alone(original: TrainingRun, scratch: Path) -> Path:
    """A folder for the JAX child to read, which must not see where PyTorch's weights ended."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for file in map(initial_weights_file, range(len(original.signatures))):
        if (original.folder / file).exists():
            (folder / file).hardlink_to(original.folder / file)
    return folder


def _stopped_early(status: ParityStatus, original: TrainingRun, loss_count: int, why: str) -> TrainingStatus:
    return TrainingStatus(status, f"under JAX it stopped after {loss_count} of {len(original.losses)} losses: {why}")


def _status_of(expected: Sequence[float], actual: Sequence[float], parameter_error: float | None) -> TrainingStatus:
    errors = _loss_errors(np.array(expected), np.array(actual))
    pairs = [
        [in_torch, in_jax if math.isfinite(in_jax) else None] for in_torch, in_jax in zip(expected, actual, strict=True)
    ]

    def status(status: ParityStatus, reason: str) -> TrainingStatus:
        return TrainingStatus(status, reason, float(errors.max()), parameter_error, pairs)

    wrong_steps = np.flatnonzero(errors > LOSS_TOLERANCE)
    if wrong_steps.size:
        first = int(wrong_steps[0])
        return status("mismatch", f"loss {first + 1} is {actual[first]:.6g}, and PyTorch's is {expected[first]:.6g}")
    if parameter_error is None:
        return status("mismatch", "the losses agree, but the parameters are not those of PyTorch's model")
    if parameter_error > PARAMETER_TOLERANCE:
        how_far = f"{parameter_error:.0%} of their change away from PyTorch's"
        return status("mismatch", f"the losses agree, but the parameters end {how_far}")
    return status(
        "verified",
        f"{len(actual)} losses match PyTorch's to {errors.max():.0e}, "
        f"and the parameters to {parameter_error:.0e} of their change",
    )


def _loss_errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Each loss's relative error. One that is near zero is measured against a tenth of the mean loss."""
    sizes = np.maximum(np.abs(expected), 0.1 * np.abs(expected).mean() + 1e-12)
    return np.asarray(np.nan_to_num(np.abs(actual - expected) / sizes, nan=_LARGEST_ERROR, posinf=_LARGEST_ERROR))


def _parameter_error(original: TrainingRun, jax_folder: Path) -> float | None:
    """How far apart the two sides' parameters end, over how far PyTorch's moved. None if JAX lacks one."""
    squared_gap = squared_change = 0.0
    try:
        for number in range(len(original.signatures)):
            initial = np.load(original.folder / initial_weights_file(number))
            expected = np.load(original.folder / final_weights_file(number))
            actual = np.load(jax_folder / final_weights_file(number))
            for key in expected:
                squared_gap += float(np.square(actual[key] - expected[key], dtype=float).sum())
                squared_change += float(np.square(expected[key] - initial[key], dtype=float).sum())
    except (OSError, KeyError, ValueError):
        return None
    if not math.isfinite(squared_gap):
        return _LARGEST_ERROR
    return min(math.sqrt(squared_gap / max(squared_change, 1e-30)), _LARGEST_ERROR)
