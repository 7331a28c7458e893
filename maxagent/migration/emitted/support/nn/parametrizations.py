"""`torch.nn.utils.parametrize`: a weight that modules compute from an original each time it is read."""

import contextvars
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.nn.containers import ModuleDict
from maxagent.migration.emitted.support.nn.weight_norms import _norm_except

# While it is set, a write to a parametrized weight is known to be an initialiser's, and no assignment.
_IS_INITIALISING = contextvars.ContextVar("is_initialising", default=False)


def _is_variable(member: Any) -> bool:
    return isinstance(member, nnx.Variable)


class ParametrizationList(Module):
    """Applies its modules in turn to the variable `original`. The first may take several, from `original0` on."""

    original: nnx.Variable

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Module:
        return list(self._modules.values())[index]

    def __call__(self) -> jax.Array:
        first, *others = self._modules.values()
        value = first(*(original[...] for original in self._members_where(_is_variable).values()))
        for parametrization in others:
            value = parametrization(value)
        return value


@functools.cache
def _with_parametrized(layer_type: type, name: str) -> type:
    """A subclass of `layer_type`, with the same name, whose attribute `name` is computed when it is read."""

    def write(layer: Any, value: Any) -> None:
        """An initialiser has no effect, as in PyTorch. Given inverses, this may be an assignment, which has."""
        has_inverses = all(hasattr(module, "right_inverse") for module in layer.parametrizations[name].children())
        if has_inverses and not _IS_INITIALISING.get():
            raise NotImplementedError(f"a write to the parametrized {name} was not translated; write to its original")

    return type(
        layer_type.__name__, (layer_type,), {name: property(lambda layer: layer.parametrizations[name](), write)}
    )


def register_parametrization(module: Any, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> Module:
    """Make the module's `tensor_name` the result of `parametrization`, after any that it has already."""
    if not is_parametrized(module, tensor_name):
        chain = ParametrizationList()
        original = getattr(module, tensor_name)
        inverse = getattr(parametrization, "right_inverse", jnp.asarray)(original[...])
        if isinstance(inverse, list | tuple):
            for index, part in enumerate(inverse):
                setattr(chain, f"original{index}", original.copy(value=part))
        else:
            chain.original = original
            original.set_value(inverse)
        delattr(module, tensor_name)
        if not is_parametrized(module):
            module.parametrizations = ModuleDict()
        module.parametrizations[tensor_name] = chain
        module.__class__ = _with_parametrized(module.__class__, tensor_name)
    chain = module.parametrizations[tensor_name]
    setattr(chain, str(len(chain)), parametrization.train(module.training))
    return module


class _WeightNorm(Module):
    """A weight as a length and a direction."""

    def __init__(self, dim: int | None) -> None:
        self.dim = -1 if dim is None else dim

    def __call__(self, length: jax.Array, direction: jax.Array) -> jax.Array:
        return length * direction / _norm_except(direction, self.dim)

    def right_inverse(self, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _norm_except(weight, self.dim), weight


@functools.cache
def _with_older_keys(layer_type: Any, name: str) -> type:
    """A subclass of `layer_type`, with the same name, that also loads what the older `weight_norm` saved."""
    renamed = {f"{name}_{part}": f"parametrizations.{name}.original{index}" for index, part in enumerate("gv")}

    def adapt_checkpoint(layer: Any, stored: dict[str, Any]) -> dict[str, Any]:
        stored = {renamed.get(key, key): tensor for key, tensor in stored.items()}
        return layer_type.adapt_checkpoint(layer, stored) if hasattr(layer_type, "adapt_checkpoint") else stored

    return type(layer_type.__name__, (layer_type,), {"adapt_checkpoint": adapt_checkpoint})


def parametrized_weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Module:
    """Make the module learn the weight `name` as a length, `original0`, and a direction, `original1`."""
    module.__class__ = _with_older_keys(module.__class__, name)
    return register_parametrization(module, name, _WeightNorm(dim))


def is_parametrized(module: Any, tensor_name: str | None = None) -> bool:
    parametrizations = getattr(module, "parametrizations", None)
    return isinstance(parametrizations, ModuleDict) and (tensor_name is None or tensor_name in parametrizations)
