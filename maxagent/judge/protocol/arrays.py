"""Arrays between processes: raw bytes, whose shape and dtype the reader already knows. Never pickles."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from pydantic import BaseModel, ConfigDict


class ArraySpec(BaseModel):
    """An array's shape, and the name of its dtype."""

    model_config = ConfigDict(frozen=True)

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Any) -> "ArraySpec":
        return cls(shape=array.shape, dtype=str(array.dtype))

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))

    @property
    def is_float(self) -> bool:
        """Whether its elements are rounded, as complex ones are too."""
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def write_arrays(folder: Path, name: str, arrays: Sequence[Any]) -> None:
    """Write each array to a file that has `name` and its position. An entry that is None gets no file."""
    for index, array in enumerate(arrays):
        if array is not None:
            np.asarray(array).tofile(folder / f"{name}-{index}.bin")


def read_array(folder: Path, name: str, index: int, spec: ArraySpec) -> np.ndarray:
    """Map one array's file into memory. Raises `ValueError` unless it is a plain file of exactly the right size."""
    path = folder / f"{name}-{index}.bin"
    if path.is_symlink() or not path.is_file() or path.stat().st_size != spec.nbytes:
        raise ValueError(f"{path.name} does not hold {spec}")
    data = np.memmap(path, np.uint8, "r") if spec.nbytes else np.empty(0, np.uint8)
    return np.asarray(data).view(spec.numpy_dtype).reshape(spec.shape)


def read_arrays(folder: Path, name: str, specs: Sequence[ArraySpec]) -> list[np.ndarray]:
    """Map the arrays that `write_arrays` has written under `name`."""
    return [read_array(folder, name, index, spec) for index, spec in enumerate(specs)]
