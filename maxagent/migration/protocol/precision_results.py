"""What one side's run below float32 gave. It lies among that side's results, which the other never sees."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import Field

from maxagent.migration.protocol.arrays import load_arrays, save_arrays
from maxagent.migration.protocol.cases import RESULTS_FOLDER, Case, FloatSafeModel, PrecisionRun

PRECISION_SECONDS = 120  # What one side may spend on a case's precision runs.


class PrecisionResults(FloatSafeModel):
    """What a precision run returned or raised. The dictionaries are by each result's name."""

    finished: bool = True
    error: str | None = None
    dtypes: dict[str, str] = Field(default_factory=dict)
    training_dtypes: dict[str, str] | None = None  # None unless it also ran in train mode.
    training_error: str | None = None
    spread: dict[str, float] = Field(default_factory=dict)  # PyTorch's largest error in reruns that round differently.

    def save(self, folder: Path, case: Case, run: PrecisionRun, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        save_arrays(folder, f"{_stem(case, run)}.npz", arrays or {})
        (folder / f"{_stem(case, run)}.json").write_text(self.model_dump_json())

    @classmethod
    def load(cls, folder: Path, case: Case, run: PrecisionRun) -> tuple["PrecisionResults", dict[str, np.ndarray]]:
        """Read what `save` wrote: the record and its arrays."""
        try:
            results = cls.model_validate_json((folder / f"{_stem(case, run)}.json").read_text())
        except (OSError, ValueError):  # The child died or ran out of time.
            return cls(finished=False), {}
        return results, load_arrays(folder, f"{_stem(case, run)}.npz")


def _stem(case: Case, run: PrecisionRun) -> str:
    return f"{RESULTS_FOLDER}/{case.number}-{run}"
