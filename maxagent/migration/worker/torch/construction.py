"""Noting how each PyTorch module was built, so that JAX can build a part whose parent it cannot."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.arrays import save_arrays
from maxagent.migration.protocol.cases import Case, Construction
from maxagent.migration.worker.torch.runs import dtype_in_jax, is_tensor, to_numpy
from maxagent.migration.worker.torch.trials import weight_statistics


class ConstructionLog:
    """Notes every module that is built from now on in this process."""

    def __init__(self) -> None:
        # By identity, since a module may define equality.
        self._arguments: dict[int, tuple[Any, list[torch.Tensor]]] = {}
        self._statistics: dict[int, dict[str, list[float]]] = {}

        def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            module: Any = object.__new__(cls)
            tensors: list[torch.Tensor] = []
            self._arguments[id(module)] = trees.encode((args, kwargs), is_tensor, tensors), tensors
            self._statistics.pop(id(module), None)
            return module

        torch.nn.Module.__new__ = staticmethod(new)  # type: ignore[assignment]
        torch.nn.modules.module.register_module_module_registration_hook(self._on_adoption)

    def _on_adoption(self, parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if child is not None and id(child) not in self._statistics:
            with contextlib.suppress(Exception):  # Its weights are lazy, or on the meta device.
                self._statistics[id(child)] = weight_statistics(child)

    def construction_of(self, module: torch.nn.Module, case: Case) -> Construction:
        tree, tensors = self._arguments.get(id(module), ({"opaque": ""}, []))
        statistics = self._statistics.get(id(module), {})
        if not trees.is_portable(tree):
            return Construction(statistics=statistics)
        numbered = {str(index): to_numpy(tensor) for index, tensor in enumerate(tensors)}
        save_arrays(Path.cwd(), case.construction_file, numbered)
        return Construction(tree=tree, dtypes=[dtype_in_jax(tensor) for tensor in tensors], statistics=statistics)
