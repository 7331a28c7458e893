"""Whether the migrated models compute the same when they are sharded over simulated devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maxagent.errors import InputError
from maxagent.migration.examples.recording import Recording
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.axes import MeshSizes, mesh_text
from maxagent.migration.protocol.cases import CaseReplay
from maxagent.migration.protocol.differences import SMALLEST_SCALE, finite_difference, magnitudes
from maxagent.migration.support_library import can_shard
from maxagent.migration.verify.comparison import ParityStatus
from maxagent.migration.verify.trial_comparison import ActualArray, OriginalTooNoisy, ResultsDiffer, TrialComparer
from maxagent.migration.verify.verification import CaseResult, Verifier, outermost

_MOST_DEVICES = 64  # Each simulated device takes threads and a copy of what is replicated.


@dataclass(frozen=True)
class ShardedModel:
    """How the model of one example, counting from 1, fared on the mesh.

    `output_error` is the largest difference from the unsharded model as a share of the output's scale, and
    `gradient_error` the norm of the difference in all gradients over their norm. `share` is what the fullest device
    holds of the parameters, over what it would hold if all were split evenly.
    """

    example: int
    name: str
    status: ParityStatus
    reason: str = ""
    output_error: float | None = None
    gradient_error: float | None = None
    share: float | None = None


@dataclass(frozen=True)
class ShardingStatus:
    """The outcome of the sharded check on one mesh."""

    status: ParityStatus
    reason: str
    mesh: MeshSizes
    models: list[ShardedModel]


def require_simulable(mesh: MeshSizes) -> None:
    if (devices := math.prod(mesh.values())) > _MOST_DEVICES:
        raise InputError(f"At most {_MOST_DEVICES} devices are simulated, not {devices}. Give a smaller --mesh.")


def check_sharded(
    verifier: Verifier, recording: Recording, case_results: Sequence[CaseResult], mesh: MeshSizes
) -> ShardingStatus:
    """Replay on `mesh` the whole models that match PyTorch, and hold each to what it computed unsharded."""
    if not can_shard(verifier.out):
        return ShardingStatus("unverified", "an earlier release wrote this folder; migrate again", mesh, [])
    whole_models = [result for result in case_results if result.parity.status == "verified" and not result.case.path]
    unsharded = {result.case.number: result for result in outermost(whole_models)}
    cases = [
        case.model_copy(update={"trials": [trial for trial in case.trials if not trial.is_edge], "precision_runs": []})
        for case in (result.case for result in unsharded.values())
    ]
    if not cases:
        return ShardingStatus("unverified", "no whole model is verified unsharded", mesh, [])
    replayed = replace(verifier, mesh=mesh).replay(recording, cases)
    models = [_compare(unsharded[result.case.number], result) for result in replayed]

    where = f"on {math.prod(mesh.values())} simulated devices ({mesh_text(mesh)})"
    if others := [model for model in models if model.status != "verified"]:
        worst = min(others, key=lambda model: model.status == "unverified")
        reason = f"{where}, {worst.name} of example {worst.example}: {worst.reason}"
        return ShardingStatus(worst.status, reason, mesh, models)
    reason = f"{where}, outputs are within {max(model.output_error or 0 for model in models):.0e} of one device's"
    if gradient_errors := [model.gradient_error for model in models if model.gradient_error is not None]:
        reason += f" and gradients within {max(gradient_errors):.0e}"
    if shares := [model.share for model in models if model.share]:
        reason += f", and a device holds at most {max(shares):.2f} times its share of the parameters"
    return ShardingStatus("verified", reason, mesh, models)


def _compare(unsharded: CaseResult, sharded: CaseResult) -> ShardedModel:
    """The limits are the verifier's own, with the unsharded model's results in the place of PyTorch's."""
    case, before, after = sharded.case, unsharded.replay, sharded.replay
    failed = ShardedModel(case.example + 1, case.name, "unsupported", sharded.parity.reason)
    if not (before and after and unsharded.folder and sharded.folder):
        return failed
    if problem := _failure(before, after):
        return replace(failed, reason=problem)

    comparer, gradient_errors = TrialComparer(case, other_side="the unsharded model"), []
    for trial in (trial for trial in case.trials if trial.index in before.finished):
        expected = load_arrays(unsharded.folder, case.results_file(trial))
        values = load_arrays(sharded.folder, case.results_file(trial))
        shared = trial.model_copy(update={"expected": [result for result in trial.expected if result.name in expected]})
        recorded = {result.label for result in shared.expected}
        results = [result for result in after.finished[trial.index] if result.label in recorded]
        actual = {result.label: ActualArray(values[result.label.name], result.dtype) for result in results}
        try:
            if trial.gradients:
                comparer.compare_gradients(shared, expected, actual)
                gradient_errors.append(_relative_norm([(expected[label.name], values[label.name]) for label in actual]))
            else:
                comparer.compare_call(shared, expected, actual)
        except ResultsDiffer as difference:
            return replace(failed, status="mismatch", reason=str(difference))
        except OriginalTooNoisy as doubt:
            return replace(failed, status="unverified", reason=str(doubt))
    output_error, gradient_error = max(comparer.errors, default=None), max(gradient_errors, default=None)
    return ShardedModel(failed.example, case.name, "verified", "", output_error, gradient_error, after.share)


def _failure(unsharded: CaseReplay, sharded: CaseReplay) -> str | None:
    """What the model can no longer do once it is sharded."""
    if error := sharded.error or sharded.weights_error:
        return f"it raised {error}"
    if sharded.jit_error and not unsharded.jit_error:
        return f"it no longer runs under jit ({sharded.jit_error})"
    if sharded.gradient_error and not unsharded.gradient_error:
        return f"JAX can no longer take its gradients ({sharded.gradient_error})"
    return None


def _relative_norm(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """The norm of all the differences over that of all the first arrays, where those are finite."""
    gaps = [np.linalg.norm(finite_difference(first, second)[np.isfinite(first)]) for first, second in pairs]
    norms = [np.linalg.norm(magnitudes(first)) for first, _ in pairs]
    return math.hypot(*gaps) / max(math.hypot(*norms), SMALLEST_SCALE)
