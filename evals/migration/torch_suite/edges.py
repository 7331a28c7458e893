"""Variations on a sample's tensors, with the values that random draws never give."""

import random
from collections.abc import Iterator, Sequence

import torch

Tensors = list[torch.Tensor]

LARGE_INTEGERS = "large integers"

_PARTNERS = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.uint8, torch.bool)


def _drawn_from(choices: Sequence[float], like: torch.Tensor, chance: random.Random) -> torch.Tensor:
    values = torch.tensor(chance.choices(choices, k=like.numel()), dtype=torch.float64).reshape(like.shape)
    return (values if like.is_floating_point() or like.is_complex() else values.long()).to(like.dtype)


def _with_first_row(tensor: torch.Tensor, value: float) -> torch.Tensor:
    changed = tensor.contiguous().clone()
    if changed.numel():
        changed.view(-1, changed.shape[-1] if changed.ndim else 1)[0] = value
    return changed


def _with_some(tensor: torch.Tensor, value: float, chance: random.Random) -> torch.Tensor:
    return tensor.masked_fill(_drawn_from([0, 0, 1], tensor, chance).bool(), value)


def _with_last(tensor: torch.Tensor, value: int) -> torch.Tensor:
    changed = tensor.contiguous().clone()
    changed.view(-1)[-1] = value
    return changed


def value_edges(
    tensors: Tensors, dtype: torch.dtype, literals: Sequence[float], chance: random.Random, has_indices: bool = False
) -> Iterator[tuple[str, Tensors]]:
    """Other values in the same shapes and dtypes. `literals` are the call's own numbers, such as bounds."""

    def is_index(position: int) -> bool:
        return has_indices and tensors[position].dtype in (torch.int64, torch.int32) and position == indices[0]

    indices = [position for position, tensor in enumerate(tensors) if tensor.dtype == torch.int64 and position]
    indices = indices or [position for position, tensor in enumerate(tensors) if tensor.dtype == torch.int64] or [-1]
    changes = {
        "zeros": torch.zeros_like,
        "some zeros": lambda tensor: _with_some(tensor, 0, chance),
        "a constant row": lambda tensor: _with_first_row(tensor, 0.7 if tensor.is_floating_point() else 3),
        "ties": lambda tensor: _drawn_from([1, 2, 2, -2], tensor, chance),
        "borders": lambda tensor: _drawn_from([0, 1, -1, 0.5, -0.5, *literals], tensor, chance),
    }
    if dtype.is_floating_point:
        changes["masked by -inf"] = lambda tensor: _with_some(tensor, -torch.inf, chance)
    elif not dtype.is_complex and dtype != torch.bool:
        limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
        large = [limits.min, limits.max, limits.max - 1, limits.max // 100 + 2, 3]
        changes[LARGE_INTEGERS] = lambda tensor: _drawn_from(large, tensor, chance)
    is_data = [tensor.dtype == dtype and not is_index(position) for position, tensor in enumerate(tensors)]
    for name, change in changes.items() if any(is_data) else ():
        yield name, [change(tensor) if changed else tensor for tensor, changed in zip(tensors, is_data, strict=True)]

    position = indices[0]
    if has_indices and position >= 0 and (index := tensors[position]).numel():
        variants = {
            "a repeated index": torch.full_like(index, int(index.flatten()[0])),
            "a negative index": _with_last(index, -1),
            "an index far below zero": _with_last(index, -1000),
            "an index past the end": _with_last(index, max((*tensors[0].shape, int(index.max()) + 1))),
        }
        for name, variant in variants.items():
            yield name, [*tensors[:position], variant, *tensors[position + 1 :]]


def mixed_dtypes(tensors: Tensors, dtype: torch.dtype, chance: random.Random) -> Tensors | None:
    """One of several operands in another dtype, and perhaps 0-d, which PyTorch promotes by other rules."""
    operands = [position for position, tensor in enumerate(tensors) if tensor.dtype == dtype and tensor.numel()]
    if len(operands) < 2 or dtype.is_complex:
        return None
    position = chance.choice(operands)
    other = _drawn_from([1, 2, 3, 0.75, 5.5], tensors[position].float(), chance).to(chance.choice(_PARTNERS))
    return [*tensors[:position], other.flatten()[0] if chance.random() < 0.4 else other, *tensors[position + 1 :]]


def other_examples(tensors: Tensors, dtype: torch.dtype) -> list[Tensors]:
    """What an example might have held in their place: axes of size 1, another rank, or another dtype."""
    other_dtypes = [other for other in (torch.float32, torch.int64) if other != dtype]
    return [
        [tensor[(slice(1),) * tensor.ndim] for tensor in tensors],
        [tensor[None] if tensor.dtype == dtype else tensor for tensor in tensors],
        [tensor[0] if tensor.ndim and len(tensor) else tensor for tensor in tensors],
        *([tensor.real.to(other) if tensor.dtype == dtype else tensor for tensor in tensors] for other in other_dtypes),
    ]
