"""Running a PyTorch module on a copy of its state, so that the run leaves no trace."""

import contextlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from maxagent.migration.emitted.parity_kit import trees

TensorChange = Callable[[torch.Tensor], torch.Tensor]
Attributes = dict[str, Any]


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class StateCopy:
    """A model's state as it is now, with its parameters and its buffers each passed through a change.

    A deep copy of the model would not do: its lambdas and hooks would still refer to the original.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        change_parameter: TensorChange = _unchanged,
        change_buffer: TensorChange = _unchanged,
    ) -> None:
        # By the identity of the original, so that what was shared stays shared.
        self._copies: dict[int, Any] = {
            id(buffer): change_buffer(buffer.detach().clone()) for buffer in model.buffers()
        }
        self._attributes: list[tuple[Attributes, Attributes]] = []  # Each object's own `vars`, and their copy.
        for module in model.modules():
            self._copy_attributes(module)
        self._values = [(parameter, change_parameter(parameter.data.clone())) for parameter in model.parameters()]

    def _copy_attributes(self, owner: Any) -> None:
        """A module or a plain object keeps its identity, and only what it holds is copied."""
        self._copies[id(owner)] = owner
        self._attributes.append((vars(owner), {name: self._copied(value) for name, value in vars(owner).items()}))

    def _copied(self, value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            self._copies[id(value)] = value.detach().clone()
        elif type(value) in (dict, OrderedDict, defaultdict, Counter):  # A module keeps its hooks in OrderedDicts.
            duplicate = self._copies[id(value)] = value.copy()
            for key, item in value.items():
                duplicate[key] = self._copied(item)
        elif type(value) in (list, deque):
            duplicate = self._copies[id(value)] = value.copy()
            duplicate.clear()
            duplicate.extend(map(self._copied, value))
        elif type(value) is tuple:
            return tuple(map(self._copied, value))
        elif type(value) in (set, np.ndarray):
            self._copies[id(value)] = value.copy()
        elif trees.is_plain_object(value):
            self._copy_attributes(value)
        return self._copies.get(id(value), value)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, the model has this state in place of its own."""
        attributes = [(live, dict(live)) for live, _ in self._attributes]
        values = [(parameter, parameter.data) for parameter, _ in self._values]
        try:
            _install(self._attributes, self._values)
            yield
        finally:
            _install(attributes, values)


def _install(attributes: list[tuple[Attributes, Attributes]], values: list[tuple[Any, torch.Tensor]]) -> None:
    for live, content in attributes:
        live.clear()
        live.update(content)
    for parameter, value in values:
        parameter.data = value
