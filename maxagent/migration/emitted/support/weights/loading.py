"""Loading PyTorch's weights."""

import math
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.explicit_axes import _allow_explicit_axes
from maxagent.migration.emitted.support.sharding import shard
from maxagent.migration.emitted.support.weights.abstract import _fill_the_rest, _is_abstract, _sharding_on_mesh
from maxagent.migration.emitted.support.weights.stored import _in_memory, _Stored, _stored_tensors

Shardings = jax.sharding.Mesh | jax.sharding.Sharding | Mapping[str, Any] | Callable[[str, tuple[int, ...]], Any] | None


class UnmatchedKeys(NamedTuple):
    """The keys that only the model has, and those that only the checkpoint has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(
    model: Any,
    state: str | PathLike[str] | Mapping[str, Any],
    strict: bool = True,
    *,
    shardings: Shardings = None,
    rngs: nnx.Rngs | None = None,
) -> UnmatchedKeys:
    """Load a safetensors file, a folder of shards, a Hugging Face name, or a mapping of `state_dict` keys to arrays.

    Tensors are read one at a time, so a model from `nnx.eval_shape` is in memory only once; `rngs` seeds its streams.
    `shardings` is a mesh for `shard`, one sharding for all, a mapping from keys, or a function of a key and a shape.
    If any key is missing, unexpected or misshapen, this raises `ValueError` and leaves the model as it was.
    """
    stored = _under_the_models_names(model, _stored_tensors(state), strict)
    variables = model.state_dict()
    matched = {key: variable for key, variable in variables.items() if key in stored}
    filled = {id(variable) for variable in matched.values()}
    unmatched = UnmatchedKeys(
        # One name of a tied weight is enough, and old checkpoints have no batch counters.
        [key for key in variables if id(variables[key]) not in filled and not key.endswith("num_batches_tracked")],
        [key for key in stored if key not in variables],
    )
    problems = [
        f"{key} has shape {stored[key].shape}, and the model needs {variable.shape}"
        for key, variable in matched.items()
        if stored[key].shape != variable.shape
    ]
    if strict:
        problems += [f"{key} is missing" for key in unmatched.missing_keys]
        problems += [f"{key} is not in the model" for key in unmatched.unexpected_keys]
    if problems:
        raise ValueError(f"These weights do not fit {type(model).__name__}:\n  " + "\n  ".join(problems))
    if isinstance(shardings, jax.sharding.Mesh):
        shard(model, shardings)
        shardings = None
    places = _places(variables, shardings)
    is_abstract = any(_is_abstract(leaf) for leaf in jax.tree.leaves(nnx.state(model)))
    # The largest go first, so that the copies made of them on the way do not add to the peak.
    for key in sorted(matched, key=lambda key: -math.prod(stored[key].shape)):
        _put(matched[key], stored.pop(key).read(), places.get(id(matched[key])))
    if is_abstract:
        _fill_the_rest(model, rngs)
    for variable in variables.values():
        if id(variable) in places and id(variable) not in filled:
            _put(variable, variable[...], places[id(variable)])
    if any(isinstance(place, jax.NamedSharding) and place.mesh.explicit_axes for place in places.values()):
        _allow_explicit_axes(model)
    return unmatched


def _put(variable: nnx.Variable, array: Any, sharding: Any) -> None:
    with jax.enable_x64():  # Or a 64-bit variable would get its values by way of 32 bits.
        if sharding is None:
            placed = jnp.array(array, variable.dtype)
        else:  # From the host, so that no device holds more than its share.
            placed = jax.device_put(np.array(array[...], variable.dtype), sharding)
    variable.set_value(jax.block_until_ready(placed))


def _places(variables: Mapping[str, nnx.Variable], shardings: Shardings) -> dict[int, Any]:
    """Each variable's sharding, by its `id`. Where `shardings` is silent, it stays on the mesh that it has."""
    if isinstance(shardings, Mapping) and (unknown := shardings.keys() - variables.keys()):
        raise ValueError(f"shardings names {min(unknown)}, which is not in the model. Use state_dict's keys.")
    places: dict[int, Any] = {}
    for key, variable in variables.items():
        chosen: Any = shardings.get(key) if isinstance(shardings, Mapping) else shardings
        chosen = chosen(key, variable.shape) if callable(chosen) else chosen
        if chosen is not None:
            try:
                chosen.shard_shape(variable.shape)
            except (ValueError, IndexError, AssertionError):
                raise ValueError(f"{key} has shape {variable.shape}, which {chosen} does not divide.") from None
            places[id(variable)] = chosen
        elif present := _sharding_on_mesh(variable.get_raw_value()):
            places.setdefault(id(variable), present)
    return places


def _under_the_models_names(model: Any, stored: dict[str, _Stored], strict: bool) -> dict[str, _Stored]:
    """The stored tensors, after each module has renamed or converted its own."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        adapt, hook = getattr(module, "adapt_checkpoint", None), getattr(module, "before_loading", None)
        own = {key: stored.pop(key) for key in list(stored) if key.startswith(prefix)} if adapt or hook else {}
        if hook:  # PyTorch's load_state_dict pre-hook, which works on the arrays themselves.
            arrays = {key: jnp.asarray(tensor.read()) for key, tensor in own.items()}
            hook(arrays, prefix, {}, strict, [], [], [])
            own = {key: _in_memory(array) for key, array in arrays.items()}
        if adapt:
            adapted = adapt({key.removeprefix(prefix): tensor for key, tensor in own.items()})
            own = {prefix + key: tensor for key, tensor in adapted.items()}
        stored |= own
    return stored
