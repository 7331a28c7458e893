"""PyTorch's FSDP and tensor-parallel wrappers. One process drives all devices, and its code sees whole arrays."""

import contextlib
import fnmatch
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from maxagent.migration.emitted.support.axes import MESH_AXES
from maxagent.migration.emitted.support.explicit_axes import _mix_in
from maxagent.migration.emitted.support.optim.backward import clip_grad_norm
from maxagent.migration.emitted.support.sharding import _BATCH_AXES, _lay_out, _named_axes, _split_batch
from maxagent.migration.emitted.support.weights.abstract import _sharding_on_mesh


def left_to_xla(*args: Any, **options: Any) -> None:
    """Stands for an option on when and where arrays move, such as a wrapping policy or the layout of an activation."""


@dataclass(frozen=True)
class DeviceMesh:
    """Some axes of the JAX mesh `mesh`. Code sees whole arrays, so to it the mesh has one rank."""

    mesh: jax.sharding.Mesh
    mesh_dim_names: tuple[str, ...]

    def __getitem__(self, names: str | tuple[str, ...]) -> "DeviceMesh":
        names = (names,) if isinstance(names, str) else names
        if unknown := set(names) - set(self.mesh_dim_names):
            raise KeyError(f"The mesh has no axis {min(unknown)!r}. Its axes are {', '.join(self.mesh_dim_names)}.")
        return DeviceMesh(self.mesh, names)

    @property
    def ndim(self) -> int:
        return len(self.mesh_dim_names)

    def get_group(self, mesh_dim: str | int = 0) -> "DeviceMesh":
        return self[mesh_dim if isinstance(mesh_dim, str) else self.mesh_dim_names[mesh_dim]]

    def size(self, mesh_dim: int | None = None) -> int:
        return 1

    def get_local_rank(self, mesh_dim: str | int | None = None) -> int:
        return 0

    get_rank = get_local_rank


def init_device_mesh(
    device_type: Any, mesh_shape: Sequence[int], *, mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """A mesh of all devices. The first size of 0 or 1, as one computed from the world's size is, takes those left."""
    names = tuple(mesh_dim_names or (f"axis_{place}" for place in range(len(mesh_shape))))
    sizes: list[int] = []
    left = jax.device_count()
    for asked in reversed(mesh_shape):  # The last axes have the most traffic, so they keep their sizes longest.
        sizes.insert(0, math.gcd(max(asked, 1), left))
        left //= sizes[0]
    sizes[next((place for place, asked in enumerate(mesh_shape) if asked <= 1), 0)] *= left
    if any(1 < asked != size for asked, size in zip(mesh_shape, sizes, strict=True)):
        warnings.warn(f"The mesh {tuple(mesh_shape)} became {tuple(sizes)}, to fit the devices.", stacklevel=2)
    return DeviceMesh(jax.make_mesh(tuple(sizes), names, (jax.sharding.AxisType.Auto,) * len(names)), names)


def _split_over(module: Any, mesh: jax.sharding.Mesh, mesh_axis: str, wishes: Mapping[int, int | None]) -> None:
    """Split over `mesh_axis` too each parameter whose id is in `wishes`: along that axis, or another that divides."""
    specs = {}
    for _, parameter, _ in _named_axes(module):
        held = _sharding_on_mesh(parameter.get_raw_value())
        spec = (*(held.spec if held and held.mesh == mesh else ()), *(None,) * parameter.ndim)[: parameter.ndim]
        layout = [tuple(jax.tree.leaves(entry)) for entry in spec]
        if id(parameter) in wishes and mesh_axis not in jax.tree.leaves(layout):
            lengths = jax.NamedSharding(mesh, jax.P(*spec)).shard_shape(parameter.shape)
            dividing = [axis for axis, length in enumerate(lengths) if length % mesh.shape[mesh_axis] == 0]
            if dividing:
                wish = wishes[id(parameter)]
                layout[wish if wish in dividing else max(dividing, key=lengths.__getitem__)] += (mesh_axis,)
        specs[id(parameter)] = jax.P(*(entry or None for entry in layout))
    _lay_out(module, mesh, specs)


class ColwiseParallel:
    """Splits a linear layer's outputs, or the width of an embedding. XLA lays out the activations."""

    weight_axis = 0

    def __init__(self, **layouts: Any) -> None:
        pass

    def wishes(self, layer: Any) -> dict[int, int]:
        """The axis to split of each parameter, by its id."""
        is_table = hasattr(layer, "num_embeddings")
        wishes = {id(layer.weight): 1 - self.weight_axis if is_table else self.weight_axis}
        has_split_bias = self.weight_axis == 0 and getattr(layer, "bias", None) is not None
        return wishes | ({id(layer.bias): 0} if has_split_bias else {})


class RowwiseParallel(ColwiseParallel):
    """Splits a linear layer's inputs, or the rows of an embedding."""

    weight_axis = 1


def parallelize_module(
    module: Any, device_mesh: DeviceMesh | None = None, parallelize_plan: Any = None, *, src_data_rank: Any = 0
) -> Any:
    """Split the layers that the plan names, in place, over a mesh of one axis. A path's parts may have wildcards."""
    device_mesh = device_mesh or init_device_mesh(None, (1,), mesh_dim_names=("tensor",))
    if device_mesh.ndim != 1:
        raise ValueError(f"Tensor parallelism takes one axis. Pass mesh[{device_mesh.mesh_dim_names[-1]!r}].")
    wishes: dict[int, int] = {}
    for path, style in (parallelize_plan if isinstance(parallelize_plan, dict) else {"": parallelize_plan}).items():
        layers = [module]
        for part in filter(None, path.split(".")):
            layers = [own for layer in layers for name, own in layer.named_children() if fnmatch.fnmatch(name, part)]
        if not layers:
            warnings.warn(f"The plan names {path}, which {type(module).__name__} does not have.", stacklevel=2)
        for layer in layers:
            wishes |= style.wishes(layer) if style is not None else {}
    _split_over(module, device_mesh.mesh, device_mesh.mesh_dim_names[0], wishes)
    return module


def compute_dtype(param_dtype: Any = None, *args: Any, **options: Any) -> Any:
    """Stands for a policy of mixed precision. Gradients are summed in the parameters' own dtype."""
    return param_dtype


class FSDPModule:
    """What `fully_shard` adds to a module: each call splits its batch, and may compute in another dtype."""

    _batch_mesh: DeviceMesh
    _compute_dtype: Any

    def _around(self: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mesh, axes = self._batch_mesh.mesh, self._batch_mesh.mesh_dim_names

        def cast(array: jax.Array) -> jax.Array:
            is_cast = self._compute_dtype and jnp.issubdtype(array.dtype, jnp.floating)
            return array.astype(self._compute_dtype) if is_cast else array

        def prepared(value: Any) -> Any:
            """A list or a cache stays the object that it is, since the call may change it."""
            return _split_batch(cast(value), mesh, axes) if isinstance(value, jax.Array) else value

        held = [(parameter, parameter[...]) for parameter in self.parameters()] if self._compute_dtype else []
        outer_axes = _BATCH_AXES.set(axes)
        try:
            for parameter, value in held:
                parameter.set_value(cast(value))
            options = {name: prepared(value) for name, value in kwargs.items()}
            return call(self, *map(prepared, args), **options)
        finally:
            _BATCH_AXES.reset(outer_axes)
            for parameter, value in held:
                parameter.set_value(value)

    unshard = reshard = set_requires_gradient_sync = set_requires_all_reduce = set_is_last_backward = left_to_xla
    set_reshard_after_forward = set_reshard_after_backward = left_to_xla
    set_modules_to_forward_prefetch = set_modules_to_backward_prefetch = left_to_xla


def fully_shard(
    module: Any, *, mesh: DeviceMesh | None = None, mp_policy: Any = None, ignored_params: Any = None, **hints: Any
) -> Any:
    """Split the parameters in place over the mesh's last axis, and each batch over all its axes.

    A parameter is split along the logical axis that `MESH_AXES` gives to `fsdp`, or else along its longest.
    """
    mesh = mesh or init_device_mesh(None, (1,), mesh_dim_names=("fsdp",))
    ignored = set(map(id, ignored_params or ()))
    for member in module if isinstance(module, list) else [module]:
        wishes = {
            id(parameter): next((axis for axis, name in enumerate(names) if MESH_AXES.get(name or "") == "fsdp"), None)
            for _, parameter, names in _named_axes(member)
            if id(parameter) not in ignored
        }
        _split_over(member, mesh.mesh, mesh.mesh_dim_names[-1], wishes)
        _mix_in(FSDPModule, member)
        member._batch_mesh, member._compute_dtype = mesh, mp_policy
    return module


class _Itself:
    """An attribute whose value is its object. Unlike a property, it yields to one that the object has of its own."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else instance


class FSDPWrapper(FSDPModule):
    """What `fully_sharded_data_parallel` adds to a module: the members of PyTorch's wrapper."""

    module = _Itself()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> jax.Array:
        return clip_grad_norm(self, max_norm, norm_type)


def fully_sharded_data_parallel(
    module: Any,
    process_group: Any = None,
    sharding_strategy: str | None = None,
    *hints: Any,
    mixed_precision: Any = None,
    device_mesh: DeviceMesh | None = None,
    **options: Any,
) -> Any:
    """PyTorch's older wrapper. It gives back the module itself, so that checkpoints keep their keys."""
    mesh = device_mesh or (process_group if isinstance(process_group, DeviceMesh) else None)
    whole = module.parameters() if sharding_strategy == "NO_SHARD" else None
    _mix_in(FSDPWrapper, module)
    return fully_shard(module, mesh=mesh, mp_policy=mixed_precision, ignored_params=whole)


def already_whole(*args: Any, **options: Any) -> contextlib.AbstractContextManager[None]:
    """Stands for a context in which parameters, a `state_dict` or a loss are gathered. Here they always look whole."""
    return contextlib.nullcontext()
