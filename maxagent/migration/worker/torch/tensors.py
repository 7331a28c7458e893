"""PyTorch's tensors on their way to NumPy's files, and to JAX."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maxagent.migration.protocol.arrays import save_arrays

Tensors = list[torch.Tensor]

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> np.ndarray:
    """A copy of a tensor or a number. Floats that NumPy does not have become float32."""
    if not is_tensor(value):
        return np.array(value)
    tensor = value.detach().to_dense().resolve_conj()
    is_foreign = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
    return (tensor.float() if is_foreign else tensor).numpy().copy()


def save_inputs(name: str, tensors: Sequence[torch.Tensor]) -> None:
    """Write the tensors of a call, in their order, to the file `name` under the working folder."""
    save_arrays(Path.cwd(), name, {str(index): to_numpy(tensor) for index, tensor in enumerate(tensors)})


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtype_in_jax(tensor: torch.Tensor) -> str:
    """The dtype in which a user would pass the tensor to JAX: int64 becomes int32, unless its values need more."""
    values = to_numpy(tensor)
    if tensor.dtype == torch.int64 and np.array_equal(values, values.astype(np.int32)):
        return "int32"
    return dtype_name(tensor)
