"""Inputs at the edges: zeros, constant rows, ties, repeated indices, extreme integers and masks with an empty row.

Each keeps the shapes and dtypes of the example's, so that JAX runs the programs that it has already compiled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from maxagent.migration.worker.torch.modes import Workload

Tensors = list[torch.Tensor]
Change = Callable[[torch.Tensor], torch.Tensor]

_TIED_VALUES = (-1.0, -0.5, 0.0, 0.5, 1.0, 2.0)  # Exact in every dtype, and the usual borders of a clamp.
_LARGE_INTEGERS = (300, 50_000, 1_000_000)  # Past 8 bits, a vocabulary, and a position in a long context.
_MOST_WORK = 4  # Times the example's. An integer that is a size, or a loop that zeros never leave, takes more.


def _is_mask(tensor: torch.Tensor) -> bool:
    """Booleans, zeros and ones, or zeros and the large negative number that is added to scores."""
    if tensor.is_complex() or tensor.dtype == torch.bool:
        return tensor.dtype == torch.bool
    is_additive = tensor.is_floating_point() and bool(((tensor == 0) | (tensor <= -1000)).all())
    return is_additive or bool(((tensor == 0) | (tensor == 1)).all())


def _is_index(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.bool else torch.zeros_like(tensor)


def _zero_row(tensor: torch.Tensor) -> torch.Tensor:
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
    return ((tensor[..., :1] * 8).ceil() / 8).expand_as(tensor).clone()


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
    mixed = tensor.flatten().clone()
    mixed[::2] = values.flatten()[::2]
    return mixed.reshape(tensor.shape)


def _large(tensor: torch.Tensor, level: int) -> torch.Tensor:
    if not _is_index(tensor) or (_is_mask(tensor) and tensor.itemsize > 2):
        return tensor
    top = min(level, torch.iinfo(tensor.dtype).max)
    return _every_other(tensor, top - torch.randint(top // 8, tensor.shape))


def _negative(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_index(tensor) or not tensor.is_signed() or _is_mask(tensor):
        return tensor
    return _every_other(tensor, -1 - tensor)


def _mask_row(tensor: torch.Tensor, is_set: bool) -> torch.Tensor:
    """Some masks mark what to keep and others what to drop, so a row is emptied in both ways."""
    if not _is_mask(tensor):
        return tensor
    is_additive = tensor.is_floating_point() and bool((tensor < 0).any())
    filled = tensor.clone()
    filled[(-1,) * max(tensor.ndim - 1, 0)] = (tensor.min() if is_additive else 1) if is_set else 0
    return filled


# Each edge has its changes from the mildest on. An input keeps the last one that PyTorch accepts.
_EDGES: dict[str, list[Change]] = {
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
EDGES = tuple(_EDGES)


class EdgeFinder:
    """`run` calls the model without leaving a trace, and raises if it refuses. The given inputs take `work`."""

    def __init__(self, given: Tensors, run: Callable[[Tensors], Any], work: int) -> None:
        self._most_work = _MOST_WORK * work
        self._given, self._run = [tensor.detach() for tensor in given], run
        self._found = [self._given]

    def inputs(self, edge: str) -> Tensors | None:
        """None if the edge changes no input, or PyTorch refuses every change."""
        accepted, hopeful = self._given, list(range(len(self._given)))
        for change in _EDGES[edge]:
            changed = dict(self._changed(change, hopeful))
            together = [changed.get(index, tensor) for index, tensor in enumerate(accepted)]
            if changed and self._accepts(together):
                accepted = together
                continue
            hopeful = []
            for index, tensor in changed.items() if len(changed) > 1 else ():
                if self._accepts(alone := [*accepted[:index], tensor, *accepted[index + 1 :]]):
                    accepted = alone
                    hopeful.append(index)
        if any(all(map(_is_same, accepted, earlier)) for earlier in self._found):
            return None
        self._found.append(accepted)
        return accepted

    def _changed(self, change: Change, indices: Sequence[int]) -> Iterator[tuple[int, torch.Tensor]]:
        for index in indices:
            tensor = self._given[index]
            with contextlib.suppress(RuntimeError, IndexError):  # It is sparse or empty, or of a rare dtype.
                if not _is_same(changed := change(tensor), tensor):
                    yield index, changed

    def _accepts(self, inputs: Tensors) -> bool:
        try:
            with Workload(self._most_work):
                self._run(inputs)
        except (Exception, SystemExit):
            return False
        return True


def _is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left is right or torch.equal(left, right)
