"""Ordinary variations on an example's tensors. `edge_cases` has the extreme ones."""

import torch

from maxagent.migration.worker.torch.tensors import Tensors

_JITTER = 2.0**-22  # A few roundings of float32.


def jittered(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with each value off by a few roundings."""
    if not _is_continuous(tensor):
        return tensor
    return tensor * (1 + _JITTER * torch.randn_like(tensor))


def redrawn(tensor: torch.Tensor) -> torch.Tensor:
    """Fresh values of the tensor's size, and of both signs."""
    if not _is_continuous(tensor):
        return tensor
    return torch.randn_like(tensor) * tensor.nan_to_num(0, 0, 0).square().mean().sqrt()


def with_larger_batch(inputs: Tensors) -> Tensors | None:
    """The inputs with their first item repeated at the end, or None if they have no batch."""
    batch_size = next((len(tensor) for tensor in inputs if tensor.ndim), 0)
    if not batch_size:
        return None

    def extended(tensor: torch.Tensor) -> torch.Tensor:
        is_batched = tensor.ndim > 0 and len(tensor) == batch_size
        return torch.cat([tensor, tensor[:1]]) if is_batched and not tensor.is_sparse else tensor

    return [extended(tensor) for tensor in inputs]


def _is_continuous(tensor: torch.Tensor) -> bool:
    """Whether it may take other values. Indices, masks and counts may not, even where they are floats."""
    return tensor.is_floating_point() and not tensor.is_sparse and not torch.equal(tensor, tensor.round())
