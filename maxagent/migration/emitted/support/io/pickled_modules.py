"""Whole modules that PyTorch pickled, rebuilt as the migrated classes of the same names."""

import functools
import inspect
from typing import Any

import jax
from flax import nnx

from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.stock import _is_library_module, _library_global

_PYTORCH_ACTIVATIONS = {
    "torch.nn.functional:relu": jax.nn.relu,
    "torch.nn.functional:silu": jax.nn.silu,
    "torch._C._nn:gelu": functools.partial(jax.nn.gelu, approximate=False),
}
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
# These hold nothing but their parts and the attributes that PyTorch's hold.
_COMPOSITE_LAYERS = ("Module", "Sequential", "Parameter", "Transformer", "DataParallel", "_")


def _stock_layer(name: str) -> type[Module] | None:
    """This library's class for one of `torch.nn`, or None if the project does not use it."""
    module, _, short = name.partition(":")
    if not module.startswith("torch.nn."):
        return None
    found = _library_global(short.removeprefix("NonDynamicallyQuantizable"))
    return found if isinstance(found, type) and issubclass(found, Module) else None


def _is_module_state(state: Any) -> bool:
    return isinstance(state, dict) and all(table in state for table in _MEMBER_TABLES)


def _own_attributes(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """A pickled module's attributes without PyTorch's bookkeeping. A module with hooks is refused."""
    for key, hooks in state.items():
        is_hook_table = key.startswith(("_forward", "_backward"))
        if is_hook_table and (getattr(hooks, "entries", None) or getattr(hooks, "args", None)):
            raise ValueError(f"its {name.partition(':')[2]} has hooks. Under PyTorch, save a state_dict() instead")
    return {
        key: value
        for key, value in state.items()
        if not (key.startswith("_") and ("hook" in key or key.startswith(("_flat_weight", "_backend", "_compiled"))))
    }


def _empty_module(cls: type[Module]) -> Any:
    module = Module()
    module.__class__ = cls
    return module


def _construct_layer(module: Module, layer: type[Module], known: dict[str, Any], rngs: nnx.Rngs) -> None:
    """Run the constructor of `layer` on `module`, with the arguments that PyTorch kept as attributes."""
    presence = {"bias": known.get("bias", known.get("in_proj_bias")), "add_bias_kv": known.get("bias_k")}
    known = {"p": known.get("norm"), **known, "rngs": rngs}
    known |= {name: value is not None and value is not False for name, value in presence.items()}
    arguments: dict[str, Any] = {}
    for ancestor in layer.__mro__[: layer.__mro__.index(Module)]:
        parameters = inspect.signature(ancestor.__init__).parameters  # type: ignore[misc]
        arguments |= {name: known[name] for name in parameters if name in known}
        if "kwargs" not in parameters:
            break
    layer.__init__(module, **arguments)


def _fill_module(module: Any, attributes: dict[str, Any]) -> None:
    """Give an empty module the attributes, buffers, parameters and children that PyTorch pickled."""
    parameters, buffers, children = (attributes.pop(table) for table in _MEMBER_TABLES)
    transient, rngs = attributes.pop("_non_persistent_buffers_set", ()), make_rngs()
    layer = next(cls for cls in type(module).__mro__ if _is_library_module(cls.__module__))
    is_composite = layer.__name__.startswith(_COMPOSITE_LAYERS)
    if not is_composite:
        _construct_layer(module, layer, {**attributes, **parameters, **buffers}, rngs)
    for name, value in attributes.items():
        if is_composite or name == "training" or not hasattr(module, name):
            setattr(module, name, value)
    for name, array in buffers.items():
        if array is not None and isinstance(held := vars(module).get(name), nnx.Variable):
            held.set_value(array)
        else:
            module.register_buffer(name, array, name not in transient)
    for name, member in {**parameters, **children}.items():
        getattr(type(module), "_hold", setattr)(module, name, member)
    if layer is not type(module):
        module.rngs = rngs  # A migrated constructor keeps a stream if its module draws.
