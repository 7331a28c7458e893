"""How a verified example fares below float32. Every error is against PyTorch's float32 output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from maxagent.migration.emitted.parity_kit.results import dtypes_agree
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.cases import Case
from maxagent.migration.protocol.differences import FEW_VALUES, relative_rms
from maxagent.migration.protocol.precision_results import PrecisionResults

Agreement = Literal["agrees", "differs", "unverified"]

# How many times PyTorch's error JAX's may be. PyTorch rounds once in a softmax or a GELU, and `jax.nn` at every step.
_MULTIPLE = 3
_MULTIPLE_FOR_FEW = 10
# Of PyTorch's error in runs where every operation is off by about a rounding, and every close decision may flip.
_MULTIPLE_OF_SPREAD = 1.5
_FLOOR = 2.0**-8  # The most that one rounding to bfloat16 moves a value.
_WORST_FIRST = ("differs", "agrees", "unverified")


@dataclass(frozen=True)
class Precision:
    """How a module fares in bfloat16, and on a TPU. Errors are relative RMS.

    `jax_error` and `torch_error` belong to one output in bfloat16: that on which JAX does worst for its limit.
    `estimated_tpu_drift` is the float32 model's error at a TPU's default matmul precision, simulated on a CPU.
    """

    bfloat16: Agreement
    reason: str = ""
    jax_error: float | None = None
    torch_error: float | None = None
    estimated_tpu_drift: float | None = None


@dataclass(frozen=True)
class _OutputPrecision:
    """How one output fares in bfloat16."""

    precision: Precision
    share_of_limit: float = 0.0  # JAX's error, over the most that it may be.

    def rank(self) -> tuple[float, ...]:
        """The worst output has the lowest rank."""
        agreement = _WORST_FIRST.index(self.precision.bfloat16)
        return agreement, -self.share_of_limit, -(self.precision.torch_error or 0)


def compare_precision(
    case: Case, expected_folder: Path, actual_folder: Path, attributes: Sequence[str]
) -> Precision | None:
    """Compare the precision runs on the outputs, and on the `attributes` named. None if the case has no such runs."""
    if not case.precision_runs:
        return None
    first_trial = case.trials[0]
    arrays = load_arrays(expected_folder, case.results_file(first_trial))
    outputs = [result.name for result in first_trial.expected if result.label.kind == "output"]
    exact = {name: arrays[name] for name in (*outputs, *attributes) if np.isfinite(arrays[name]).any()}

    torch_run, torch_arrays = PrecisionResults.load(expected_folder, case, "bfloat16")
    jax_run, jax_arrays = PrecisionResults.load(actual_folder, case, "bfloat16")
    precision = compare_bfloat16(exact, torch_run, torch_arrays, jax_run, jax_arrays)

    float_outputs = {name: array for name, array in exact.items() if name in outputs and array.dtype.kind in "fc"}
    _, rounded = PrecisionResults.load(actual_folder, case, "drift")
    return replace(precision, estimated_tpu_drift=_drift(float_outputs, rounded))


def compare_bfloat16(
    exact: Mapping[str, np.ndarray],
    torch_run: PrecisionResults,
    torch_arrays: Mapping[str, np.ndarray],
    jax_run: PrecisionResults,
    jax_arrays: Mapping[str, np.ndarray],
) -> Precision:
    """Hold JAX's error in bfloat16 to PyTorch's own. `exact` has PyTorch's results in float32."""
    if torch_run.error:
        verb = "refuses it: " if torch_run.finished else ""
        return Precision("unverified", f"PyTorch {verb}{torch_run.error}")
    if jax_run.error:
        return Precision("differs", f"it raises {jax_run.error}")
    if not torch_run.finished or not jax_run.finished:
        return Precision("unverified", "the run did not finish")
    outputs = [
        _compare_output(name, array, torch_run.spread.get(name, 0), torch_arrays.get(name), jax_arrays.get(name))
        for name, array in exact.items()
    ]
    worst = min(outputs, key=_OutputPrecision.rank, default=_unverified("no output holds a finite number")).precision
    if problem := _dtype_problem(torch_run.dtypes, jax_run.dtypes):
        reason = f"{problem}, and {worst.reason}" if worst.bfloat16 == "differs" else problem
        return replace(worst, bfloat16="differs", reason=reason)
    if worst.bfloat16 != "differs" and (problem := _training_problem(torch_run, jax_run)):
        return replace(worst, bfloat16="differs", reason=f"in train mode, {problem}")
    return worst


def worst_of(found: Sequence[Precision]) -> Precision | None:
    """Sum several examples up: the worst agreement, with its errors, and the largest drift."""
    if not found:
        return None
    drifts = [precision.estimated_tpu_drift for precision in found if precision.estimated_tpu_drift is not None]
    worst = min(found, key=lambda precision: (_WORST_FIRST.index(precision.bfloat16), -(precision.jax_error or 0)))
    return replace(worst, estimated_tpu_drift=max(drifts, default=None))


def _compare_output(
    name: str, exact: np.ndarray, spread: float, in_torch: np.ndarray | None, in_jax: np.ndarray | None
) -> _OutputPrecision:
    if in_torch is None or in_torch.shape != exact.shape:
        return _unverified(f"PyTorch's own {name} changes shape")
    if in_jax is None:
        return _far_off(f"{name} is missing")
    if math.isinf(spread):
        return _unverified(f"the shape of {name} changes with rounding")
    if in_jax.shape != exact.shape:
        return _far_off(f"{name} has shape {in_jax.shape}, and in PyTorch {exact.shape}")
    is_finite = np.isfinite(exact) & np.isfinite(in_torch)
    if not is_finite.any():
        return _unverified(f"PyTorch's own {name} is not finite")

    torch_error, jax_error = relative_rms(exact, in_torch, is_finite), relative_rms(exact, in_jax, is_finite)
    if math.isinf(jax_error):
        return _far_off(f"{name} is not finite where PyTorch's is", torch_error)
    is_discrete = exact.dtype.kind not in "fc"
    if is_discrete and (torch_error or spread):
        return _unverified(f"PyTorch's own {name} changes with rounding")

    multiple = _MULTIPLE_FOR_FEW if is_finite.sum() < FEW_VALUES else _MULTIPLE
    limit = max(multiple * torch_error, _MULTIPLE_OF_SPREAD * spread) + _FLOOR
    if jax_error > limit:
        reason = f"{name} is off by {jax_error:.1e}, and in PyTorch by {torch_error:.1e}"
        return _OutputPrecision(Precision("differs", reason, jax_error, torch_error), jax_error / limit)
    if limit >= 1:  # Zeros would pass.
        reason = f"PyTorch's own {name} is too far off to compare with"
        return _OutputPrecision(Precision("unverified", reason, jax_error, torch_error))
    return _OutputPrecision(Precision("agrees", "", jax_error, torch_error), jax_error / limit)


def _unverified(reason: str) -> _OutputPrecision:
    return _OutputPrecision(Precision("unverified", reason))


def _far_off(reason: str, torch_error: float | None = None) -> _OutputPrecision:
    return _OutputPrecision(Precision("differs", reason, torch_error=torch_error), share_of_limit=math.inf)


def _dtype_problem(expected: Mapping[str, str], actual: Mapping[str, str]) -> str | None:
    for name, dtype in expected.items():
        if name in actual and not dtypes_agree(dtype, actual[name]):
            return f"{name} is {actual[name]}, and in PyTorch {dtype}"
    return None


def _training_problem(torch_run: PrecisionResults, jax_run: PrecisionResults) -> str | None:
    if torch_run.training_dtypes is None:
        return None
    if jax_run.training_error:
        return f"it or its gradient raises {jax_run.training_error}"
    return _dtype_problem(torch_run.training_dtypes, jax_run.training_dtypes or {})


def _drift(exact: Mapping[str, np.ndarray], rounded: Mapping[str, np.ndarray]) -> float | None:
    """The largest error of any output, or None unless each can be compared."""
    if any(name not in rounded or rounded[name].shape != array.shape for name, array in exact.items()):
        return None
    errors = (relative_rms(array, rounded[name], np.isfinite(array)) for name, array in exact.items())
    worst = max(errors, default=math.inf)
    return worst if math.isfinite(worst) else None
