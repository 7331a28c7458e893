"""Arrays between processes: raw bytes, whose shape and dtype the reader already knows. Never pickles."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from pydantic import BaseModel, ConfigDict

# Scaling overflows a softmax that skips its maximum; negating exposes work skipped for one sign.
INPUT_VARIANTS = {"drawn": 1, "scaled": 32, "negated": -1}


class ArraySpec(BaseModel):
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
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    def resized(self, sizes: Mapping[int, int]) -> "ArraySpec":
        """Axes of equal size shrink together, so whatever relied on their being equal still holds."""
        return ArraySpec(shape=tuple(sizes.get(size, size) for size in self.shape), dtype=self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def write_arrays(folder: Path, name: str, arrays: Sequence[Any]) -> None:
    for index, array in enumerate(arrays):
        np.asarray(array).tofile(folder / f"{name}-{index}.bin")


def read_arrays(folder: Path, name: str, specs: Sequence[ArraySpec]) -> list[np.ndarray]:
    """Mapped, not loaded. Raises `ValueError` unless each file is a plain one of exactly the right size."""
    arrays: list[np.ndarray] = []
    for index, spec in enumerate(specs):
        path = folder / f"{name}-{index}.bin"
        if path.is_symlink() or not path.is_file() or path.stat().st_size != spec.nbytes:
            raise ValueError(f"{path.name} does not hold {spec}")
        data = np.memmap(path, np.uint8, "r") if spec.nbytes else np.empty(0, np.uint8)
        arrays.append(np.asarray(data).view(spec.numpy_dtype).reshape(spec.shape))
    return arrays


def variant_inputs(
    folder: Path, specs: Sequence[ArraySpec], sizes: Mapping[int, int], variant: str
) -> list[np.ndarray]:
    """The drawn inputs cut down to `sizes`, with the floats multiplied by the variant's factor."""
    inputs = []
    for spec, array in zip(specs, read_arrays(folder, "input", specs), strict=True):
        corner = np.array(array[tuple(slice(size) for size in spec.resized(sizes).shape)])
        inputs.append(corner * np.asarray(INPUT_VARIANTS[variant], corner.dtype) if spec.is_float else corner)
    return inputs
