"""Edge cases for an example: zeros, constant rows, ties, repeated indices, extreme integers and empty masks.

Each keeps the shapes and dtypes of the example's, so that JAX runs the programs that it has already compiled.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from maxagent.migration.worker.torch.modes import WorkCounter
from maxagent.migration.worker.torch.state import TensorChange
from maxagent.migration.worker.torch.tensors import Tensors

_TIED_VALUES = (-1.0, -0.5, 0.0, 0.5, 1.0, 2.0)  # Exact in every dtype, and the usual borders of a clamp.
_LARGE_INTEGERS = (300, 50_000, 1_000_000)  # Past 8 bits, a vocabulary, and a position in a long context.
_MOST_WORK = 4  # Times the example's. An integer that is a size, or a loop that zeros never leave, takes more.


def _is_mask(tensor: torch.Tensor) -> bool:
    """Whether it holds booleans, or zeros and ones, or zeros and the large negative number that is added to scores."""
    if tensor.dtype == torch.bool:
        return True
    if tensor.is_complex():
        return False
    is_additive = tensor.is_floating_point() and bool(((tensor == 0) | (tensor <= -1000)).all())
    return is_additive or bool(((tensor == 0) | (tensor == 1)).all())


def _is_index(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


# Each of the changes below returns a tensor that it does not apply to as it is.


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.bool else torch.zeros_like(tensor)


def _zero_row(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros at the end, as padding leaves them."""
    if _is_mask(tensor):
        return tensor
    padded = tensor.clone()
    if tensor.ndim > 1:
        padded[..., -1, :] = 0
    elif tensor.ndim:
        padded[len(tensor) // 2 :] = 0
    return padded


def _constant_rows(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or not tensor.ndim or _is_mask(tensor):
        return tensor
    eighths = (tensor[..., :1] * 8).ceil() / 8  # Their sums are exact, so a row's variance is exactly zero.
    return eighths.expand_as(tensor).clone()


def _ties(tensor: torch.Tensor, values: Sequence[float]) -> torch.Tensor:
    if not tensor.is_floating_point() or _is_mask(tensor):
        return tensor
    tied = torch.tensor(values, dtype=tensor.dtype)[torch.randint(len(values), tensor.shape)]
    if tensor.ndim:  # Even a short row has its largest value twice.
        tied.scatter_(-1, tied.argmin(-1, keepdim=True), tied.amax(-1, keepdim=True))
        tied.view(-1)[-1] = 0
    return tied


def _repeated(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_index(tensor) or not tensor.ndim:
        return tensor
    return tensor.amax(-1, keepdim=True).expand_as(tensor).clone()


def _every_other(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The tensor with every other element taken from `values`."""
    mixed = tensor.flatten().clone()
    mixed[::2] = values.flatten()[::2]
    return mixed.reshape(tensor.shape)


def _large(tensor: torch.Tensor, level: int) -> torch.Tensor:
    if not _is_index(tensor):
        return tensor
    if _is_mask(tensor) and tensor.itemsize > 2:  # Narrow integers are tried even so, since they overflow soonest.
        return tensor
    top = min(level, torch.iinfo(tensor.dtype).max)
    return _every_other(tensor, top - torch.randint(top // 8, tensor.shape))


def _negative(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_index(tensor) or not tensor.is_signed() or _is_mask(tensor):
        return tensor
    return _every_other(tensor, -1 - tensor)


def _mask_row(tensor: torch.Tensor, is_set: bool) -> torch.Tensor:
    """The mask with its last row all set or all clear. Some masks mark what to keep, and others what to drop."""
    if not _is_mask(tensor):
        return tensor
    is_additive = tensor.is_floating_point() and bool((tensor < 0).any())
    set_value = tensor.min() if is_additive else 1
    last_row = (-1,) * max(tensor.ndim - 1, 0)
    filled = tensor.clone()
    filled[last_row] = set_value if is_set else 0
    return filled


# By its description, each edge case's changes from the mildest on. An input keeps the last one that PyTorch accepts.
_CHANGES: dict[str, list[TensorChange]] = {
    "on zeros": [_zeros],
    "with a row of zeros": [_zero_row],
    "on constant rows": [_constant_rows],
    "on tied values": [functools.partial(_ties, values=values) for values in ((0.0, 0.5, 1.0), _TIED_VALUES)],
    "on repeated indices": [_repeated],
    "on large integers": [functools.partial(_large, level=level) for level in _LARGE_INTEGERS],
    "on negative integers": [_negative],
    "with a mask's row all false": [functools.partial(_mask_row, is_set=False)],
    "with a mask's row all true": [functools.partial(_mask_row, is_set=True)],
}
EDGE_CASES = tuple(_CHANGES)


class EdgeCaseFinder:
    """Finds the inputs for each edge case that PyTorch accepts.

    `run` calls the model without leaving a trace, and raises if it refuses. `work` is what the `given` inputs take.
    """

    def __init__(self, given: Tensors, run: Callable[[Tensors], Any], work: int) -> None:
        self._most_work = _MOST_WORK * work
        self._given, self._run = [tensor.detach() for tensor in given], run
        self._found = [self._given]

    def inputs(self, edge_case: str) -> Tensors | None:
        """None if the edge case gives nothing new: it changes no input, or PyTorch refuses every change."""
        accepted = self._given
        changeable = list(range(len(self._given)))  # The inputs of which no milder change was refused.
        for change in _CHANGES[edge_case]:
            changed = self._changed(change, changeable)
            together = [changed.get(index, tensor) for index, tensor in enumerate(accepted)]
            if changed and self._accepts(together):
                accepted = together
                continue
            if len(changed) <= 1:
                break
            changeable = []
            for index, tensor in changed.items():
                alone = [*accepted[:index], tensor, *accepted[index + 1 :]]
                if self._accepts(alone):
                    accepted = alone
                    changeable.append(index)
        if any(all(map(_is_same, accepted, earlier)) for earlier in self._found):
            return None
        self._found.append(accepted)
        return accepted

    def _changed(self, change: TensorChange, indices: Sequence[int]) -> dict[int, torch.Tensor]:
        """Of the inputs at `indices`, those that `change` alters, by index."""
        altered = {}
        for index in indices:
            with contextlib.suppress(RuntimeError, IndexError):  # It is sparse or empty, or of a rare dtype.
                tensor = change(self._given[index])
                if not _is_same(tensor, self._given[index]):
                    altered[index] = tensor
        return altered

    def _accepts(self, inputs: Tensors) -> bool:
        try:
            with WorkCounter(self._most_work):
                self._run(inputs)
        except (Exception, SystemExit):
            return False
        return True


def _is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left is right or torch.equal(left, right)
