"""How a verified example fares below float32. Every error is against PyTorch's float32 output."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from maxagent.migration.emitted.parity_kit.results import dtypes_agree
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.cases import Case, Outputs
from maxagent.migration.protocol.differences import FEW_VALUES, relative_rms

Agreement = Literal["agrees", "differs", "unverified"]

# PyTorch rounds once in a softmax or a GELU, and `jax.nn` at every step. docs/precision.md has the ratios measured.
_MULTIPLE = 3
_MULTIPLE_FOR_FEW = 10
# Of PyTorch's error in runs where every operation is off by about a rounding, and every close decision may flip.
_MULTIPLE_OF_SPREAD = 1.5
_FLOOR = 2.0**-8  # The most that one rounding to bfloat16 moves a value.
_WORST_FIRST = ("differs", "agrees", "unverified")


@dataclass(frozen=True)
class Precision:
    """Errors are relative RMS. The two in bfloat16 belong to one output: that on which JAX does worst for its limit.

    `estimated_tpu_drift` is the float32 model's error at a TPU's default matmul precision, simulated on a CPU.
    """

    bfloat16: Agreement
    reason: str = ""
    jax_error: float | None = None
    torch_error: float | None = None
    estimated_tpu_drift: float | None = None


def judge_precision(
    case: Case, expected_folder: Path, actual_folder: Path, attributes: Sequence[str]
) -> Precision | None:
    """On the outputs, and on those `attributes`."""
    if not case.precision_runs:
        return None
    results = load_arrays(expected_folder, case.results_file(case.trials[0]))
    exact = {
        name: array
        for name, array in results.items()
        if (name.startswith("output") or name in attributes) and np.isfinite(array).any()
    }
    theirs, ours = (Outputs.load(folder, case, "bfloat16") for folder in (expected_folder, actual_folder))
    floats = {name: array for name, array in exact.items() if name.startswith("output") and array.dtype.kind in "fc"}
    drift = _drift(floats, Outputs.load(actual_folder, case, "drift")[1])
    return replace(compare_bfloat16(exact, *theirs, *ours), estimated_tpu_drift=drift)


def compare_bfloat16(
    exact: Mapping[str, np.ndarray],
    torch_run: Outputs,
    torch_arrays: Mapping[str, np.ndarray],
    jax_run: Outputs,
    jax_arrays: Mapping[str, np.ndarray],
) -> Precision:
    if torch_run.error:
        verb = "refuses it: " if torch_run.finished else ""
        return Precision("unverified", f"PyTorch {verb}{torch_run.error}")
    if jax_run.error:
        return Precision("differs", f"it raises {jax_run.error}")
    if not torch_run.finished or not jax_run.finished:
        return Precision("unverified", "the run did not finish")
    compared = [
        _compare_output(name, exact[name], torch_run.spread.get(name, 0), torch_arrays, jax_arrays) for name in exact
    ]
    nothing = 0.0, Precision("unverified", "no output holds a finite number")
    _, found = min(
        compared,
        key=lambda pair: (_WORST_FIRST.index(pair[1].bfloat16), -pair[0], -(pair[1].torch_error or 0)),
        default=nothing,
    )
    if problem := next(_dtype_problems(torch_run.dtypes, jax_run.dtypes), None):
        reason = f"{problem}, and {found.reason}" if found.bfloat16 == "differs" else problem
        return replace(found, bfloat16="differs", reason=reason)
    if found.bfloat16 != "differs" and (problem := _training_problem(torch_run, jax_run)):
        return replace(found, bfloat16="differs", reason=f"in train mode, {problem}")
    return found


def _compare_output(
    name: str,
    exact: np.ndarray,
    spread: float,
    torch_arrays: Mapping[str, np.ndarray],
    jax_arrays: Mapping[str, np.ndarray],
) -> tuple[float, Precision]:
    """With the share of its limit that JAX's error takes."""
    if name not in torch_arrays or torch_arrays[name].shape != exact.shape:
        return 0.0, Precision("unverified", f"PyTorch's own {name} changes shape")
    if name not in jax_arrays:
        return math.inf, Precision("differs", f"{name} is missing")
    if math.isinf(spread):
        return 0.0, Precision("unverified", f"the shape of {name} changes with rounding")
    if jax_arrays[name].shape != exact.shape:
        return math.inf, Precision(
            "differs", f"{name} has shape {jax_arrays[name].shape}, and in PyTorch {exact.shape}"
        )
    finite = np.isfinite(exact) & np.isfinite(torch_arrays[name])
    if not finite.any():
        return 0.0, Precision("unverified", f"PyTorch's own {name} is not finite")
    theirs, ours = (relative_rms(exact, arrays[name], finite) for arrays in (torch_arrays, jax_arrays))
    if math.isinf(ours):
        return ours, Precision("differs", f"{name} is not finite where PyTorch's is", None, theirs)
    if exact.dtype.kind not in "fc" and max(theirs, spread):
        return 0.0, Precision("unverified", f"PyTorch's own {name} changes with rounding")
    multiple = _MULTIPLE_FOR_FEW if finite.sum() < FEW_VALUES else _MULTIPLE
    limit = max(multiple * theirs, _MULTIPLE_OF_SPREAD * spread) + _FLOOR
    if ours > limit:
        reason = f"{name} is off by {ours:.1e}, and in PyTorch by {theirs:.1e}"
        return ours / limit, Precision("differs", reason, ours, theirs)
    if limit >= 1:  # Zeros would pass.
        return 0.0, Precision("unverified", f"PyTorch's own {name} is too far off to compare with", ours, theirs)
    return ours / limit, Precision("agrees", "", ours, theirs)


def _dtype_problems(expected: Mapping[str, str], actual: Mapping[str, str]) -> Iterator[str]:
    for name, dtype in expected.items():
        if name in actual and not dtypes_agree(dtype, actual[name]):
            yield f"{name} is {actual[name]}, and in PyTorch {dtype}"


def _training_problem(torch_run: Outputs, jax_run: Outputs) -> str | None:
    if torch_run.training_dtypes is None:
        return None
    if jax_run.training_error:
        return f"it or its gradient raises {jax_run.training_error}"
    return next(_dtype_problems(torch_run.training_dtypes, jax_run.training_dtypes or {}), None)


def _drift(exact: Mapping[str, np.ndarray], rounded: Mapping[str, np.ndarray]) -> float | None:
    if any(name not in rounded or rounded[name].shape != array.shape for name, array in exact.items()):
        return None
    errors = (relative_rms(array, rounded[name], np.isfinite(array)) for name, array in exact.items())
    worst = max(errors, default=math.inf)
    return worst if math.isfinite(worst) else None


def worst_of(found: Sequence[Precision]) -> Precision | None:
    """Over several examples: the worst verdict, with its errors, and the largest drift."""
    if not found:
        return None
    drifts = [one.estimated_tpu_drift for one in found if one.estimated_tpu_drift is not None]
    worst = min(found, key=lambda one: (_WORST_FIRST.index(one.bfloat16), -(one.jax_error or 0)))
    return replace(worst, estimated_tpu_drift=max(drifts, default=None))
