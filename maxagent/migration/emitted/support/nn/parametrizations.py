"""`torch.nn.utils.parametrize`: a weight that modules compute from an original each time it is read."""

import functools
from typing import Any

import jax
from flax import nnx

from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.nn.containers import ModuleDict


class ParametrizationList(Module):
    """Applies its modules in turn to the variable `original`."""

    original: nnx.Variable

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Module:
        return list(self._modules.values())[index]

    def __call__(self) -> jax.Array:
        value = self.original[...]
        for parametrization in self._modules.values():
            value = parametrization(value)
        return value


@functools.cache
def _with_parametrized(layer_type: type, name: str) -> type:
    """A subclass of `layer_type`, with the same name, whose attribute `name` is computed when it is read."""

    def write(layer: Any, value: Any) -> None:
        """An initialiser has no effect, as in PyTorch. Given inverses, this may be an assignment, which has."""
        if all(hasattr(module, "right_inverse") for module in layer.parametrizations[name].children()):
            raise NotImplementedError(f"a write to the parametrized {name} was not translated; write to its original")

    return type(
        layer_type.__name__, (layer_type,), {name: property(lambda layer: layer.parametrizations[name](), write)}
    )


def register_parametrization(module: Any, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> Module:
    """Make the module's `tensor_name` the result of `parametrization`, after any that it has already."""
    if not is_parametrized(module, tensor_name):
        chain = ParametrizationList()
        chain.original = getattr(module, tensor_name)
        if hasattr(parametrization, "right_inverse"):
            inverse = parametrization.right_inverse(chain.original[...])
            if not isinstance(inverse, jax.Array):
                raise NotImplementedError("a parametrization with several originals was not translated")
            chain.original.set_value(inverse)
        delattr(module, tensor_name)
        if not is_parametrized(module):
            module.parametrizations = ModuleDict()
        module.parametrizations[tensor_name] = chain
        module.__class__ = _with_parametrized(module.__class__, tensor_name)
    chain = module.parametrizations[tensor_name]
    setattr(chain, str(len(chain)), parametrization.train(module.training))
    return module


def is_parametrized(module: Any, tensor_name: str | None = None) -> bool:
    parametrizations = getattr(module, "parametrizations", None)
    return isinstance(parametrizations, ModuleDict) and (tensor_name is None or tensor_name in parametrizations)
