"""PyTorch's sparse tensors in coordinate format, held as dense arrays."""

from typing import Any

import jax
import jax.numpy as jnp


def sparse_coo_array(indices: Any, values: Any, size: Any = None, dtype: Any = None) -> jax.Array:
    """Zeros, with `values[i]` added at the position `indices[:, i]`."""
    indices, values = jnp.asarray(indices, int), jnp.asarray(values, dtype)
    if size is None:
        size = (*(indices.max(1, initial=-1) + 1).tolist(), *values.shape[1:])
    return jnp.zeros(size, values.dtype).at[tuple(indices)].add(values)
