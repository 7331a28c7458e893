"""The original's run in bfloat16, and how far its results move when it rounds in other ways."""

import contextlib
import time

import numpy as np
import torch

from maxagent.migration.protocol.differences import FEW_VALUES, relative_rms
from maxagent.migration.protocol.labels import by_name
from maxagent.migration.protocol.precision_results import PRECISION_SECONDS, PrecisionResults
from maxagent.migration.worker.torch.modes import QuickProducts
from maxagent.migration.worker.torch.rounding import RoundingNoise
from maxagent.migration.worker.torch.runs import CallResults, TorchRunner
from maxagent.migration.worker.torch.state import StateCopy

_MOST_RERUNS = 6  # Where one says little: a decision may flip or not, and few values may be lucky.
_SLOW_SECONDS = 1


def to_bfloat16(tensor: torch.Tensor) -> torch.Tensor:
    """Cast floats, and leave other tensors."""
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def run_in_bfloat16(
    runner: TorchRunner, in_float32: CallResults, training_attributes: list[str] | None
) -> tuple[PrecisionResults, dict[str, np.ndarray]]:
    """Repeat the first trial on the runner's model, which is in bfloat16 already. Returns the record and the arrays.

    `training_attributes` are those that the model changes in train mode, or None if it does not run there.
    """
    exact = in_float32.arrays
    inputs = [to_bfloat16(tensor) for tensor in runner.inputs]

    def run(mode: contextlib.AbstractContextManager[object]) -> CallResults:
        with StateCopy(runner.model).in_use(), QuickProducts(), mode:
            return runner.outputs(inputs, in_float32.attributes)

    started = time.monotonic()
    results = run(contextlib.nullcontext())
    seconds_per_run = time.monotonic() - started

    spread = {label: 0.0 for label in results.arrays if label in exact}
    has_few_values = any(0 < exact[label].size < FEW_VALUES for label in spread)
    for number in range(_MOST_RERUNS):
        # Each seed is used with both signs.
        noise = RoundingNoise(seed=number // 2, sign=-1 if number % 2 else 1, bfloat16=True)
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):  # A check of the model's.
            rerun = run(noise).arrays
            spread = {label: max(error, _error(exact[label], rerun.get(label))) for label, error in spread.items()}
        is_well_sampled = number > 0 and not has_few_values
        is_enough = not noise.took_a_decision and (is_well_sampled or seconds_per_run > _SLOW_SECONDS)
        is_out_of_time = time.monotonic() - started + seconds_per_run > PRECISION_SECONDS / 2
        if is_enough or is_out_of_time:
            break

    record = PrecisionResults(dtypes=by_name(results.dtypes), spread=by_name(spread))
    if training_attributes is not None:
        with contextlib.suppress(Exception), StateCopy(runner.model).in_use(), QuickProducts():
            runner.model.train()
            record.training_dtypes = by_name(runner.outputs(inputs, training_attributes).dtypes)
    return record, by_name(results.arrays)


def _error(exact: np.ndarray, rerun: np.ndarray | None) -> float:
    if rerun is None or rerun.shape != exact.shape:
        return np.inf
    return relative_rms(exact, rerun, np.isfinite(exact) & np.isfinite(rerun))
