"""Running a PyTorch module on a copy of its state, so that the run leaves no trace."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

Change = Callable[[torch.Tensor], torch.Tensor]


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class StateCopy:
    """A model's state as it is now, with its parameters and its buffers each passed through a change.

    A deep copy of the model would not do: its lambdas and hooks would still refer to the original.
    """

    def __init__(self, model: torch.nn.Module, parameters: Change = _unchanged, buffers: Change = _unchanged) -> None:
        copies = {id(buffer): buffers(buffer.detach().clone()) for buffer in model.buffers()}

        def copied(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                return copies.setdefault(id(value), value.detach().clone())
            if type(value) in (dict, OrderedDict):  # Hooks are kept in the latter.
                return type(value)({key: copied(item) for key, item in value.items()})
            return [copied(item) for item in value] if type(value) is list else value

        self._attributes = [(vars(module), copied(vars(module))) for module in model.modules()]
        self._values = [(parameter, parameters(parameter.data.clone())) for parameter in model.parameters()]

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


def _install(attributes: list[tuple[dict[str, Any], Any]], values: list[tuple[Any, torch.Tensor]]) -> None:
    for live, content in attributes:
        live.clear()
        live.update(content)
    for parameter, value in values:
        parameter.data = value
