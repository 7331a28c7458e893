"""What the two sides of a verification tell the verifier. Arrays travel beside these records, never as pickles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from maxagent.migration.protocol.arrays import load_arrays, save_arrays
from maxagent.migration.protocol.differences import finite_difference, mask_weights
from maxagent.migration.protocol.errors import RaisedError

EXAMPLES_FILE = "maxagent_examples.py"
HANG_FILE = ".hang"  # A child that had to be ended in native code leaves its traceback here.
TORCH_ENVIRONMENT = {
    # TorchScript would compile the source as it is on disk, where nothing observes it.
    "PYTORCH_JIT": "0",
    "TORCHDYNAMO_DISABLE": "1",
    # Python runs between any two of a trial's operations, and threads that spin meanwhile take a core each.
    "OMP_WAIT_POLICY": "PASSIVE",
    "THP_MEM_ALLOC_ENABLE": "1",  # Large tensors come and go, and would each be faulted in page by page.
}

# The first trial again: in bfloat16 on both sides, and in JAX at a TPU's simulated matmul precision.
PrecisionRun = Literal["bfloat16", "drift"]
PRECISION_SECONDS = 120


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Expected(_Record):
    """One array that PyTorch computed, and how far it moved in runs whose numbers were off by a rounding.

    `dtype` is None for what was no tensor, such as a Python number.
    """

    name: str
    dtype: str | None = None
    largest_noise: float
    total_noise: float

    @classmethod
    def of(
        cls, name: str, dtype: str | None, array: np.ndarray, twins: list[np.ndarray | None], inherited: float = 0
    ) -> "Expected":
        """`inherited` is the noise that a buffer or an attribute brings from earlier calls."""
        alike = [twin for twin in twins if twin is not None and twin.shape == array.shape]
        if len(alike) < len(twins):
            return cls(name=name, dtype=dtype, largest_noise=np.inf, total_noise=np.inf)
        gap = np.max([finite_difference(array, twin) for twin in alike], axis=0)
        gap = np.where(np.isfinite(array), gap, 0)
        largest = float(np.max(gap * mask_weights(array), initial=0)) + inherited
        return cls(name=name, dtype=dtype, largest_noise=largest, total_noise=float(np.linalg.norm(gap.reshape(-1))))


class Trial(_Record):
    """One call. A case's trials run in order on one model, so state carries over as it would in use.

    Those that take gradients or try an edge leave no trace. `dtypes` are those in which JAX gets the inputs.
    """

    index: int = 0
    description: str
    training: bool = False
    gradients: bool = False
    is_edge: bool = False
    dtypes: list[str] = []
    shapes: list[list[int]] = []
    epsilon: float = 0.0
    attributes: list[str] = []  # The paths of those that the call changes.
    cotangents: dict[str, float] = {}  # The weight of each output and attribute in the loss.
    expected: list[Expected] = []

    @property
    def is_isolated(self) -> bool:
        return self.gradients or self.is_edge


class Construction(_Record):
    """How a part was built. `tree` has its constructor's arguments, if they can be written down."""

    tree: Any = None
    dtypes: list[str] = []
    statistics: dict[str, list[float]] = {}  # Of its weights, before its parents initialised them again.


class Case(_Record):
    """The submodule at `path` of an example's model. `classes` gives the project's (file, class) behind each part."""

    number: int
    example: int
    path: str
    name: str
    classes: dict[str, list[tuple[str, str]]]
    error: str | None = None
    is_lost: bool = False  # The `error` is no exception: it crashed, hung or ran out of memory.
    construction: Construction | None = None  # For a part of a model that JAX could not build.
    argument_tree: Any = None
    trials: list[Trial] = []
    fresh_statistics: dict[str, list[float]] = {}
    call_sites: dict[str, str] = {}  # Every submodule that was called, with the line if it is in the project.
    seeded_weights: dict[str, tuple[int, list[int], float, float]] = {}
    draws_in_eval: bool = False
    changes_inputs: bool = False
    notes: list[str] = []
    precision_runs: list[PrecisionRun] = []  # Those that JAX is to make.

    @property
    def where_lost(self) -> str:
        """What befell a case that `is_lost`."""
        return f"example {self.example + 1}, where PyTorch {self.error}"

    @property
    def weights_file(self) -> str:
        return f"given/{self.number}-weights.npz"

    @property
    def construction_file(self) -> str:
        return f"given/{self.number}-construction.npz"

    @property
    def stage(self) -> str:
        return f"case {self.number}"

    @property
    def precision_stage(self) -> str:
        return f"case {self.number} in bfloat16"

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
    # In train mode. None if the run there raised, as `training_error` then says.
    training_dtypes: dict[str, str] | None = None
    training_error: str | None = None
    spread: dict[str, float] = {}  # PyTorch's largest error for each result, over runs that round in other ways.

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

    finished: dict[int, dict[str, str]] = {}  # By trial, the dtypes of its results.
    trial: int | None = None
    error: RaisedError | None = None
    weights_error: str | None = None
    jit_error: str | None = None
    gradient_error: str | None = None
    fresh_statistics: dict[str, list[float]] = {}
    streams_differ: bool = True
    skipped: dict[str, RaisedError] = {}
