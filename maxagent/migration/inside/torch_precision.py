"""The original's run in bfloat16, and how far its results move when it rounds in other ways."""

import contextlib

import numpy as np
import torch

from maxagent.migration.cases import Outputs
from maxagent.migration.differences import FEW_VALUES, relative_rms
from maxagent.migration.inside.torch_rounding import Rounding
from maxagent.migration.inside.torch_runs import Results, Runner
from maxagent.migration.inside.torch_state import StateCopy

_MOST_PAIRS = 3  # Of runs, where one says little: a decision may flip or not, and few values may be lucky.


def narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def run_in_bfloat16(runner: Runner, first: Results, *, is_large: bool) -> tuple[Outputs, dict[str, np.ndarray]]:
    """The runner's model is in bfloat16 already. `first` has its results in float32."""
    exact, attributes = first.arrays, first.attributes
    inputs = [narrowed(tensor) for tensor in runner.inputs]

    def run(mode: contextlib.AbstractContextManager[object]) -> Results:
        with StateCopy(runner.model).in_use(), mode:
            return runner.outputs(inputs, attributes)

    results = run(contextlib.nullcontext())
    spread = {name: 0.0 for name in results.arrays if name in exact}
    has_few = any(0 < exact[name].size < FEW_VALUES for name in spread)
    for seed in range(_MOST_PAIRS):
        modes = [Rounding(seed, sign, bfloat16=True) for sign in (1, -1)]
        for mode in modes:
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):  # A check of the model's.
                twin = run(mode).arrays
                spread = {name: max(error, _error(exact[name], twin.get(name))) for name, error in spread.items()}
        if not any(mode.decided for mode in modes) and (is_large or not has_few):
            break
    return Outputs(dtypes=results.dtypes, spread=spread), results.arrays


def _error(exact: np.ndarray, twin: np.ndarray | None) -> float:
    if twin is None or twin.shape != exact.shape:
        return np.inf
    return relative_rms(exact, twin, np.isfinite(exact) & np.isfinite(twin))
