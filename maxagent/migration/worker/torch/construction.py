"""Noting how each PyTorch module was built, so that JAX can build a part whose parent it cannot."""

import contextlib
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.cases import Case, Construction, WeightStatistics
from maxagent.migration.worker.torch.tensors import Tensors, dtype_in_jax, is_tensor, save_inputs
from maxagent.migration.worker.torch.weights import weight_statistics


class ConstructionLog:
    """Notes the arguments and the first weights of every module that is built from now on in this process."""

    def __init__(self) -> None:
        # By identity, since a module may define equality.
        self._arguments: dict[int, tuple[Any, Tensors]] = {}  # Their tree, and the tensors in it.
        self._statistics: dict[int, dict[str, WeightStatistics]] = {}
        torch.nn.Module.__new__ = staticmethod(self._new_module)  # type: ignore[assignment]
        torch.nn.modules.module.register_module_module_registration_hook(self._on_adoption)

    def save(self, module: torch.nn.Module, case: Case) -> Construction:
        """How the case's module was built. The tensors among its arguments are written to the case's file."""
        tree, tensors = self._arguments.get(id(module), (None, []))
        statistics = self._statistics.get(id(module), {})
        if tree is None or not trees.is_portable(tree):
            return Construction(statistics=statistics)
        save_inputs(case.construction_file, tensors)
        dtypes = [dtype_in_jax(tensor) for tensor in tensors]
        return Construction(argument_tree=tree, dtypes=dtypes, statistics=statistics)

    def _new_module(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = object.__new__(cls)
        tensors: Tensors = []
        self._arguments[id(module)] = trees.encode((args, kwargs), is_tensor, tensors), tensors
        self._statistics.pop(id(module), None)  # Its identity may have been another's before.
        return module

    def _on_adoption(self, parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        """A module is assigned to its parent when its own constructor is done, and the parent's has not touched it."""
        if child is not None and id(child) not in self._statistics:
            with contextlib.suppress(Exception):  # Its weights are lazy, or on the meta device.
                self._statistics[id(child)] = weight_statistics(child)
