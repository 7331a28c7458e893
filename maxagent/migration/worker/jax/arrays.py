"""JAX's arrays on their way from and to NumPy's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.protocol.arrays import load_arrays


def load_inputs(folder: Path, name: str, dtypes: Sequence[str]) -> list[jax.Array]:
    """Read recorded arrays in their `dtypes`. A 64-bit dtype is kept if the migrated code has switched those on."""
    arrays = load_arrays(folder, name).values()
    return [jnp.asarray(array.astype(jnp.dtype(dtype)), dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def to_numpy(array: Any) -> np.ndarray:
    """The values in a dtype that NumPy's files can hold, which bfloat16 and float8 are not."""
    values = np.asarray(array)
    is_foreign = is_float(values) and not np.issubdtype(values.dtype, np.floating)
    return values.astype(np.float32) if is_foreign else values


def dtype_name(array: Any) -> str:
    """The name of the array's dtype. A Python number or a NumPy array has the one that jit would return it in."""
    return str(array.dtype if isinstance(array, jax.Array) else jax.dtypes.canonicalize_dtype(array.dtype))


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))
