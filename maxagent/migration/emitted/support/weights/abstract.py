"""Models from `nnx.eval_shape`: what no checkpoint holds is computed by running their constructors again."""

import abc
import inspect
import secrets
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.module import ModuleMeta

from maxagent.migration.emitted.support.sharding import _moved


class _Recipe:
    """A constructor's arguments. Any two are equal, so that they do not make equal models differ under jit."""

    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._traced, self._as_built = module, _arrays_by_path(module)

    def changed_since(self) -> set[tuple[Any, ...]]:
        """The arrays that got new values after the constructor, but for streams and casts, which can be made again."""
        now = _arrays_by_path(self._traced)
        return {
            path
            for path, built in self._as_built.items()
            if "rngs" not in path and now.get(path, built) is not built and now[path].dtype == built.dtype
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Recipe)

    def __hash__(self) -> int:
        return 0


class _ModuleType(ModuleMeta):
    """The metaclass of `Module`, which gives a traced module its recipe, if the arguments outlive the trace."""

    def __init__(cls, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if abc.ABC not in cls.__mro__:  # NNX enforces `abstractmethod` in any module, and PyTorch only in such a one.
            cls.__abstractmethods__ = frozenset()

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if name != "rngs"}
        has_recipe = isinstance(jnp.zeros(()), jax.core.Tracer) and _can_be_used_again((args, options))
        module = super().__call__(*args, **kwargs)
        if has_recipe:
            vars(module)["_recipe"] = _Recipe(module, args, options)
        return module


def _can_be_used_again(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_can_be_used_again, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, nnx.Pytree | nnx.Variable | jax.core.Tracer | Iterator)


def _is_abstract(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def _sharding_on_mesh(array: Any) -> jax.NamedSharding | None:
    """The array's sharding, if that names devices in a mesh."""
    sharding = getattr(array, "sharding", None)
    is_on_mesh = isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)
    return sharding if is_on_mesh else None


def _arrays_by_path(module: Any) -> dict[tuple[Any, ...], Any]:
    flat = nnx.to_flat_state(nnx.state(module))
    return {path: leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf for path, leaf in flat}


def _rebuilt(module: Any, wanted: dict[tuple[Any, ...], Any], rngs: nnx.Rngs) -> dict[tuple[Any, ...], jax.Array]:
    """The `wanted` arrays, from running the module's constructor under jit, which never makes the others."""
    recipe, cls = module._recipe, type(module)
    takes_stream = any(
        name == "rngs" or parameter.kind is parameter.VAR_KEYWORD
        for name, parameter in inspect.signature(cls.__init__).parameters.items()
    )

    def build(key: jax.Array) -> list[Any]:
        stream = {"rngs": nnx.Rngs(key)} if takes_stream else {}
        arrays = _arrays_by_path(cls(*recipe.args, **recipe.kwargs, **stream))
        return [_made_like(arrays.get(path), abstract) for path, abstract in wanted.items()]

    shardings = (_sharding_on_mesh(abstract) for abstract in wanted.values())
    explicit = next((sharding.mesh for sharding in shardings if sharding and sharding.mesh.explicit_axes), None)
    key = rngs() if explicit is None else jax.device_put(rngs(), jax.NamedSharding(explicit, jax.P()))
    return {path: array for path, array in zip(wanted, jax.jit(build)(key), strict=True) if array is not None}


def _made_like(array: Any, abstract: Any) -> Any:
    """The traced array with the dtype and sharding of `abstract`, or None if it has another shape."""
    if array is None or array.shape != abstract.shape:
        return None
    array = array if array.dtype == abstract.dtype else array.astype(abstract.dtype)
    sharding = _sharding_on_mesh(abstract)
    return _moved(array, sharding) if sharding else array


def _fill_the_rest(model: Any, rngs: nnx.Rngs | None) -> None:
    """Compute the arrays of a model from `nnx.eval_shape` that no checkpoint gave, such as streams and masks."""
    built = [module for module in model.modules() if "_recipe" in vars(module)]
    for module in built:
        if wanted := {path: array for path, array in _arrays_by_path(module).items() if _is_abstract(array)}:
            if changed := wanted.keys() & module._recipe.changed_since():
                raise ValueError(
                    f"{'.'.join(map(str, min(changed)))} is in no checkpoint, and was changed after its module was "
                    "built. Change it after loading, or build this model without nnx.eval_shape."
                )
            rngs = nnx.Rngs(secrets.randbits(31)) if rngs is None else rngs
            nnx.update(module, nnx.from_flat_state(_rebuilt(module, wanted, rngs)))
        del module._recipe
    for path, array in _arrays_by_path(model).items():
        if _is_abstract(array):
            raise ValueError(
                f"{'.'.join(map(str, path))} is in no checkpoint, and its constructor cannot make it again. "
                "Build this model without nnx.eval_shape."
            )
