"""The original's run in bfloat16, and how far its results move when it rounds in other ways."""

import contextlib
import time

import numpy as np
import torch

from maxagent.migration.protocol.cases import PRECISION_SECONDS, Outputs
from maxagent.migration.protocol.differences import FEW_VALUES, relative_rms
from maxagent.migration.worker.torch.modes import QuickProducts
from maxagent.migration.worker.torch.rounding import Rounding
from maxagent.migration.worker.torch.runs import Results, Runner
from maxagent.migration.worker.torch.state import StateCopy

_MOST_RUNS = 6  # Where one says little: a decision may flip or not, and few values may be lucky.
_SLOW_SECONDS = 1


def narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def run_in_bfloat16(runner: Runner, first: Results, trained: list[str] | None) -> tuple[Outputs, dict[str, np.ndarray]]:
    """The runner's model is in bfloat16 already. `first` has its results in float32.

    If it runs in train mode, `trained` has the attributes that it changes there.
    """
    exact, attributes = first.arrays, first.attributes
    inputs = [narrowed(tensor) for tensor in runner.inputs]

    def run(mode: contextlib.AbstractContextManager[object]) -> Results:
        with StateCopy(runner.model).in_use(), QuickProducts(), mode:
            return runner.outputs(inputs, attributes)

    started = time.monotonic()
    results = run(contextlib.nullcontext())
    seconds = time.monotonic() - started
    spread = {name: 0.0 for name in results.arrays if name in exact}
    has_few = any(0 < exact[name].size < FEW_VALUES for name in spread)
    for number in range(_MOST_RUNS):
        mode = Rounding(number // 2, -1 if number % 2 else 1, bfloat16=True)
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):  # A check of the model's.
            twin = run(mode).arrays
            spread = {name: max(error, _error(exact[name], twin.get(name))) for name, error in spread.items()}
        is_enough = not mode.decided and (seconds > _SLOW_SECONDS or (number > 0 and not has_few))
        if is_enough or time.monotonic() - started + seconds > PRECISION_SECONDS / 2:
            break
    outputs = Outputs(dtypes=results.dtypes, spread=spread)
    if trained is not None:
        with contextlib.suppress(Exception), StateCopy(runner.model).in_use(), QuickProducts():
            runner.model.train()
            outputs.training_dtypes = runner.outputs(inputs, trained).dtypes
    return outputs, results.arrays


def _error(exact: np.ndarray, twin: np.ndarray | None) -> float:
    if twin is None or twin.shape != exact.shape:
        return np.inf
    return relative_rms(exact, twin, np.isfinite(exact) & np.isfinite(twin))
