"""Meshes, and splitting a model's parameters over one by the tables in `axes`."""

import contextvars
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.axes import LOGICAL_AXES, MESH_AXES
from maxagent.migration.emitted.support.explicit_axes import _allow_explicit_axes

_AxisNames = tuple[str | None, ...]
# What other libraries call the axes of `make_mesh`.
_MESH_SYNONYMS = {"batch": "data", "dp": "data", "model": "tensor", "tp": "tensor", "ep": "expert"}
# Within the call of a module from `fully_shard`, the mesh axes that split its batch, whatever their names.
_BATCH_AXES: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("batch_axes", default=())
_MOST_GROWTH = 1.1  # Of what a device holds, for the sake of a layout with less traffic.


def make_mesh(
    data: int = 1, fsdp: int = 1, tensor: int = 1, expert: int = 1, *, devices: Sequence[Any] | None = None
) -> jax.sharding.Mesh:
    """A mesh of `devices`, by default all. `data` and `fsdp` split the batch, and all but `data` the parameters."""
    sizes = {"data": data, "fsdp": fsdp, "tensor": tensor, "expert": expert}
    asked = ", ".join(f"{name}={size!r}" for name, size in sizes.items() if size != 1) or "size 1"
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes.values()):
        raise ValueError(f"A mesh's sizes are positive integers, and {asked} has another.")
    devices = jax.devices() if devices is None else list(devices)
    if (needed := math.prod(sizes.values())) != len(devices):
        fix = "pass devices=" if needed < len(devices) else f"simulate them on a CPU with JAX_NUM_CPU_DEVICES={needed}"
        raise ValueError(
            f"A mesh of {asked} needs {needed} devices, not {len(devices)}. "
            f"Choose sizes whose product is {len(devices)}, or {fix}."
        )
    axis_types = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types, devices=devices)


def shard(model: Any, mesh: jax.sharding.Mesh) -> Any:
    """Split the model's parameters over `mesh` in place, copy its other arrays to every device, and return it.

    A model from `nnx.eval_shape` stays abstract, and `load_state_dict` then loads it straight into this layout.
    """
    specs = partition_specs(model, _checked(mesh))
    _lay_out(model, mesh, {id(parameter): specs[path] for path, parameter, _ in _named_axes(model)})
    if mesh.explicit_axes:
        _allow_explicit_axes(model)
    return model


def shard_batch(batch: Any, mesh: jax.sharding.Mesh) -> Any:
    """Split each array's first axis over the mesh's `data` and `fsdp` axes, as far as they divide it."""
    return _split_batch(batch, mesh, [axis for axis in _checked(mesh).axis_names if _role(axis) in ("data", "fsdp")])


def logical_axes(model: Any) -> dict[str, _AxisNames]:
    """The names of each parameter's axes, by its path. An axis without a name has None."""
    return {path: names for path, _, names in _named_axes(model)}


def partition_specs(model: Any, mesh: Any) -> dict[str, jax.P]:
    """How `shard` would split each parameter, by its path. The model and the mesh may both be abstract."""
    sizes = tuple((axis, size) for axis, size in mesh.shape.items() if size > 1 and _role(axis) != "data")
    known = {"fsdp", "tensor", "expert", *filter(None, MESH_AXES.values())}
    for axis, _ in sizes:
        if _role(axis) not in known:
            raise ValueError(
                f"The mesh has an axis {axis!r}, which MESH_AXES does not use. Name the axes data, "
                f"{', '.join(sorted(known))}, as make_mesh does, or edit that table."
            )
    shapes, wishes = {}, {}
    for path, parameter, names in _named_axes(model):
        if unknown := set(names) - {None, *MESH_AXES}:
            raise ValueError(f"LOGICAL_AXES gives {path} the axis {min(map(repr, unknown))}. Add it to MESH_AXES.")
        shapes[path], wishes[path] = parameter.shape, tuple(MESH_AXES[name] if name else "" for name in names)
    smallest = {path: _best_spec(shape, wishes[path], sizes) for path, shape in shapes.items()}
    # A norm's scale or an adapter that is split every way makes XLA split the activations so, and gather them again.
    lighter = smallest | {path: jax.P(None) for path, shape in shapes.items() if len(shape) == 1}
    for path, shape in shapes.items():
        if followed := _adapter_wishes(path, shapes, wishes):
            lighter[path] = _best_spec(shape, followed, tuple(axis for axis in sizes if _role(axis[0]) in followed))

    def held(specs: Mapping[str, jax.P]) -> float:
        parts = (math.prod(mesh.shape[axis] for axis in jax.tree.leaves(tuple(specs[path]))) for path in shapes)
        return sum(math.prod(shape) / count for shape, count in zip(shapes.values(), parts, strict=True))

    return lighter if held(lighter) <= _MOST_GROWTH * held(smallest) else smallest


def _adapter_wishes(
    path: str, shapes: Mapping[str, tuple[int, ...]], wishes: Mapping[str, _AxisNames]
) -> _AxisNames | None:
    """For qwix's `[inputs, rank]` and `[rank, outputs]`, the wishes of their `[outputs, inputs]` weight."""
    weight, _, factor = path.rpartition("_lora_")
    if len(shapes.get(weight, ())) != 2 or len(shapes[path]) != 2 or not all(wishes[weight]):
        return None
    outputs, inputs = wishes[weight]
    return (inputs, None) if factor == "a" else (None, outputs)


def _role(mesh_axis: str) -> str:
    return mesh_axis if mesh_axis in MESH_AXES.values() else _MESH_SYNONYMS.get(mesh_axis, mesh_axis)


def _checked(mesh: jax.sharding.Mesh) -> jax.sharding.Mesh:
    if not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"Expected a mesh, such as make_mesh(fsdp=2, tensor=4), not {type(mesh).__name__}.")
    return mesh


def _named_axes(model: Any) -> Iterator[tuple[str, nnx.Variable, _AxisNames]]:
    """Each parameter with its path and logical axes. A tied one comes under each path, with the same axes."""
    modules = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}
    parameters = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
    for path, module in modules.items():
        # With the frozen ones, and the other names of tied ones.
        own: dict[str, Any] = getattr(module, "_own_parameters", dict)()
        parameters |= {(*path, name): parameter for name, parameter in own.items()}
    names: dict[int, _AxisNames] = {}
    for path, parameter in parameters.items():
        if listed := _listed_axes(path, parameter.ndim, modules):
            names.setdefault(id(parameter), listed)
    for path, parameter in parameters.items():
        yield ".".join(map(str, path)), parameter, names.get(id(parameter), (None,) * parameter.ndim)


def _listed_axes(path: tuple[Any, ...], ndim: int, modules: Mapping[tuple[Any, ...], Any]) -> _AxisNames | None:
    """The entry of `LOGICAL_AXES` for the parameter at `path`, from the outermost module that has one."""
    for depth in range(len(path)):
        keys = [".".join(map(str, path[depth:]))]
        while (wider := re.sub(r"\b\d+\b", "*", keys[-1], count=1)) != keys[-1]:
            keys.append(wider)
        for cls in type(modules.get(path[:depth])).__mro__:
            entries = LOGICAL_AXES.get(cls.__name__, {})
            names = next((entries[key] for key in keys if key in entries), None)
            if names and len(names) == ndim:
                return tuple(names)
    return None


@functools.cache
def _best_spec(shape: tuple[int, ...], wishes: _AxisNames, sizes: tuple[tuple[str, int], ...]) -> jax.P:
    """The layout with the smallest shards, then with the most wishes met, and then on the longest axes.

    Each axis of the array wishes for one mesh axis, for any (""), or to stay whole (None).
    """
    splittable = [axis for axis, wish in enumerate(wishes) if wish is not None]
    best_merit, best_layout = (0, 0, 0, 0), []
    for places in itertools.product([*splittable, None], repeat=len(sizes)):
        placed = [(axis, name, size) for axis, (name, size) in zip(places, sizes, strict=True) if axis is not None]
        parts = [math.prod(size for axis, _, size in placed if axis == own) for own in range(len(shape))]
        if any(length % count for length, count in zip(shape, parts, strict=True)):
            continue
        wishes_met = sum(size for axis, name, size in placed if wishes[axis] == _role(name))
        # Any other mesh axis on the residual stream would clash with the activations, which have it whole.
        clashes = sum(wishes[axis] == "fsdp" != _role(name) for axis, name, _ in placed)
        merit = math.prod(parts), wishes_met, -clashes, sum(shape[axis] for axis, _, _ in placed)
        if merit > best_merit:
            # The wished-for axis leads, so that gathering the others leaves each device one contiguous block.
            best_merit, best_layout = merit, sorted(placed, key=lambda place: wishes[place[0]] != _role(place[1]))
    return jax.P(*(tuple(name for axis, name, _ in best_layout if axis == own) or None for own in range(len(shape))))


def _lay_out(model: Any, mesh: jax.sharding.Mesh, specs: Mapping[int, jax.P]) -> None:
    """Put the variables whose ids are in `specs` on the mesh in that layout, and replicate all other arrays."""
    for path, leaf in nnx.to_flat_state(nnx.state(model)):
        if not isinstance(leaf, nnx.Variable):
            nnx.update(model, nnx.from_flat_state({path: _moved(leaf, jax.NamedSharding(mesh, jax.P()))}))
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable):
            spec = specs.get(id(variable), jax.P())
            move = functools.partial(_moved, sharding=jax.NamedSharding(mesh, spec))
            variable.set_value(jax.tree.map(move, variable.get_raw_value()))
            if id(variable) in specs:
                # Optimisers and qwix copy this metadata. With eager sharding they would need a mesh in context.
                variable.set_metadata(out_sharding=tuple(spec), eager_sharding=False)


def _moved(array: Any, sharding: jax.NamedSharding) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    if isinstance(array, jax.core.Tracer):
        move = jax.sharding.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
        return move(array, sharding)
    if isinstance(array, jax.Array):
        with jax.enable_x64():  # Or a 64-bit array would be narrowed.
            return jax.device_put(array, sharding)
    return jax.device_put(array, sharding) if isinstance(array, np.ndarray) else array


def _split_batch(batch: Any, mesh: jax.sharding.Mesh, axes: Sequence[str]) -> Any:
    def split(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        dividing = _dividing(len(leaf), mesh, axes) if leaf.ndim else ()
        return _moved(leaf, jax.NamedSharding(mesh, jax.P(dividing) if dividing else jax.P()))

    return jax.tree.map(split, batch)


def _as_batch(activation: jax.Array) -> jax.Array:
    """Under jit on a mesh, keep `[batch, ..., width]` split by samples.

    XLA would else split its width over `fsdp`, as the weight's is, and give each device the whole batch.
    """
    mesh = jax.typeof(activation).sharding.mesh
    named = _BATCH_AXES.get() or [axis for axis in mesh.axis_names if _role(axis) in ("data", "fsdp")]
    axes = [axis for axis in named if axis in mesh.auto_axes and mesh.shape[axis] > 1]
    if not axes or activation.ndim < 3 or not isinstance(activation, jax.core.Tracer):
        return activation
    spec = jax.P(_dividing(len(activation), mesh, axes) or None, *[jax.P.UNCONSTRAINED] * (activation.ndim - 1))
    return jax.lax.with_sharding_constraint(activation, jax.NamedSharding(mesh, spec))


def _dividing(length: int, mesh: Any, axes: Sequence[str]) -> tuple[str, ...]:
    """As many of these mesh axes as divide `length` together."""
    dividing: tuple[str, ...] = ()
    for axis in axes:
        if length % math.prod(mesh.shape[name] for name in (*dividing, axis)) == 0:
            dividing += (axis,)
    return dividing
