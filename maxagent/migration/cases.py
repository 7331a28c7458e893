"""What the two sides of a verification tell the verifier. Arrays travel beside these records, never as pickles."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

EXAMPLES_FILE = "maxagent_examples.py"

# The first trial again: in bfloat16 on both sides, and in JAX at a TPU's simulated matmul precision.
PrecisionRun = Literal["bfloat16", "drift"]
PRECISION_SECONDS = 120


def save_arrays(folder: Path, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    (folder / name).parent.mkdir(exist_ok=True)
    np.savez(folder / name, *arrays.values(), names=np.array(json.dumps(list(arrays))), allow_pickle=False)


def load_arrays(folder: Path, name: str) -> dict[str, np.ndarray]:
    with np.load(folder / name, allow_pickle=False) as file:
        return {key: file[f"arr_{index}"] for index, key in enumerate(json.loads(file["names"].item()))}


def finite_difference(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Zero where the two are equal, infinities and NaN included, and infinite where only one is finite."""
    with np.errstate(all="ignore"):
        gap = np.abs(left.astype(np.result_type(left, right, np.float64)) - right)
    return np.where(
        (left == right) | (np.isnan(left) & np.isnan(right)), 0.0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf)
    )


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Expected(_Record):
    """One array that PyTorch computed, and how far it moved when weights and inputs were off by a rounding."""

    name: str
    largest_noise: float
    total_noise: float

    @classmethod
    def of(cls, name: str, array: np.ndarray, twins: list[np.ndarray | None], inherited: float = 0) -> "Expected":
        """`inherited` is the noise that a buffer brings from earlier calls."""
        alike = [twin for twin in twins if twin is not None and twin.shape == array.shape]
        if len(alike) < len(twins):
            return cls(name=name, largest_noise=np.inf, total_noise=np.inf)
        gap = np.max([finite_difference(array, twin)[np.isfinite(array)] for twin in alike], axis=0)
        return cls(name=name, largest_noise=gap.max(initial=0) + inherited, total_noise=float(np.linalg.norm(gap)))


class Trial(_Record):
    """One call. A case's trials run in order on one model, so state carries over as it would in use."""

    index: int
    description: str
    training: bool
    gradients: bool
    dtypes: list[str] = []
    shapes: list[list[int]] = []
    epsilon: float = 0.0
    expected: list[Expected] = []


class Case(_Record):
    """The submodule at `path` of an example's model. `classes` gives the project's (file, class) behind each part."""

    number: int
    example: int
    path: str
    name: str
    classes: dict[str, list[tuple[str, str]]]
    error: str | None = None
    tree: Any = None
    trials: list[Trial] = []
    fresh_statistics: dict[str, list[float]] = {}
    call_sites: dict[str, str] = {}  # Every submodule that was called, with the line if it is in the project.
    seeded_weights: dict[str, tuple[int, list[int], float, float]] = {}
    draws_in_eval: bool = False
    notes: list[str] = []
    precision_runs: list[PrecisionRun] = []  # Those that JAX is to make.

    @property
    def weights_file(self) -> str:
        return f"given/{self.number}-weights.npz"

    def inputs_file(self, trial: Trial) -> str:
        return f"given/{self.number}-{trial.index}.npz"

    def results_file(self, trial: Trial) -> str:
        return f"results/{self.number}-{trial.index}.npz"

    @property
    def replay_file(self) -> str:
        return f"{self.number}.json"


class Outputs(_Record):
    """What one side's precision run returned or raised. It lies among its results, which the other never sees."""

    finished: bool = True
    error: str | None = None
    dtypes: dict[str, str] = {}

    def save(self, folder: Path, case: Case, run: PrecisionRun, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        save_arrays(folder, f"results/{case.number}-{run}.npz", arrays or {})
        (folder / f"results/{case.number}-{run}.json").write_text(self.model_dump_json())

    @classmethod
    def load(cls, folder: Path, case: Case, run: PrecisionRun) -> tuple["Outputs", dict[str, np.ndarray]]:
        try:
            outputs = cls.model_validate_json((folder / f"results/{case.number}-{run}.json").read_text())
        except (OSError, ValueError):  # The child died or ran out of time.
            return cls(finished=False), {}
        return outputs, load_arrays(folder, f"results/{case.number}-{run}.npz")


class Replay(_Record):
    """How a case went in JAX. `error` is what was raised, in `trial` or else while building the model."""

    finished: list[int] = []
    trial: int | None = None
    error: str | None = None
    weights_error: str | None = None
    jit_error: str | None = None
    fresh_statistics: dict[str, list[float]] = {}
    streams_differ: bool = True
    skipped: dict[str, str] = {}
