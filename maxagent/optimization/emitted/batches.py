"""Running a kernel on a batch that is larger than those it was checked for, or that lies on several devices."""

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.core import get_axis_env
from jax.sharding import AxisType, PartitionSpec

Function = Callable[..., list[Any]]


class BatchAxes(NamedTuple):
    """The axis of each array along which samples lie that do not affect each other. Weights have None."""

    inputs: Sequence[int | None]
    outputs: Sequence[int]


def in_pieces(function: Function, axes: BatchAxes, count: int) -> Function:
    """Make `function` take `count` times the batch, one piece after another."""

    def run(*arrays: Any) -> list[Any]:
        def on_piece(pieces: list[Any]) -> list[Any]:
            return function(*(array if piece is None else piece for array, piece in zip(arrays, pieces, strict=True)))

        stacks = [_stack_of_pieces(array, axis, count) for array, axis in zip(arrays, axes.inputs, strict=True)]
        outputs = zip(jax.lax.map(on_piece, stacks), axes.outputs, strict=True)
        return [jax.lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2) for stack, axis in outputs]

    return run if count > 1 else function


def _stack_of_pieces(array: Any, axis: int | None, count: int) -> Any:
    if axis is None:
        return None
    return jnp.moveaxis(array.reshape(*array.shape[:axis], count, -1, *array.shape[axis + 1 :]), axis, 0)


def mesh_of(arrays: Sequence[Any]) -> jax.sharding.AbstractMesh:
    """The mesh that is set, or else that on which the arrays lie. It is empty if there is none."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def compilers_axes(mesh: jax.sharding.AbstractMesh) -> list[str]:
    """The mesh's axes over which the compiler divides the work. It cannot divide a kernel."""
    return [name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind != AxisType.Manual]


def axes_taken_by_vmap() -> set[Any]:
    """The mesh's axes over which an enclosing `vmap` divides its own axis. No public function gives them."""
    return {*get_axis_env().spmd_axis_names, *get_axis_env().explicit_mesh_axis_names}


def on_each_device(
    function: Function, axes: BatchAxes | None, batch_over: tuple[str, ...], results: list[Any]
) -> Function:
    """Make each device run `function` on its part of the batch. `results` are the types that the outputs must have."""

    def spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, batch_over or None)

    def run(*arrays: Any) -> list[Any]:
        mesh = mesh_of(arrays)
        input_axes = axes.inputs if axes else [None] * len(arrays)
        output_axes = axes.outputs if axes else [None] * len(results)
        mapped = jax.shard_map(
            # Within another `shard_map`, JAX cannot lower one that keeps values for its backward pass.
            jax.checkpoint(function) if mesh.manual_axes else function,
            mesh=mesh,
            axis_names=set(compilers_axes(mesh)),
            in_specs=tuple(map(spec, input_axes)),
            out_specs=list(map(spec, output_axes)),
            check_vma=_types_say_what_varies(),
        )
        placed = [_placed(array, spec(axis), mesh) for array, axis in zip(arrays, input_axes, strict=True)]
        outputs = zip(mapped(*placed), results, strict=True)
        return [_placed(output, result.sharding.spec, mesh) for output, result in outputs]

    return run


def _placed(array: Any, spec: PartitionSpec, mesh: jax.sharding.AbstractMesh) -> Any:
    """Along explicit axes an array moves only if it is told to. Along the others the compiler moves it."""
    if not mesh.explicit_axes:
        return array
    names = [names if isinstance(names, tuple) else (names,) for names in spec]
    explicit = [tuple(name for name in along_axis if name in mesh.explicit_axes) or None for along_axis in names]
    return jax.reshard(array, jax.NamedSharding(mesh, PartitionSpec(*explicit)))


def in_both_passes(function: Function, context: Callable[[], Any]) -> Function:
    """Make a function run in a context. So does its backward pass, which JAX traces later."""

    def run(*arrays: Any) -> list[Any]:
        axes, is_checked = frozenset[str]().union(*map(_varying_axes, arrays)), _types_say_what_varies()

        def call(step: Callable[..., Any], *arguments: Any) -> Any:
            with context():
                return _unaware_of_devices(axes, step, arguments) if is_checked else step(*arguments)

        differentiable = jax.custom_vjp(lambda *arrays: call(function, *arrays))
        differentiable.defvjp(
            lambda *arrays: call(functools.partial(jax.vjp, function), *arrays),
            lambda pull_back, cotangents: call(operator.call, pull_back, cotangents),
        )
        return list(differentiable(*_varying_along(axes, arrays)))

    return run


def _types_say_what_varies() -> bool:
    """Whether this is inside a `shard_map` with `check_vma`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and _varying_axes(jax.lax.pcast(jnp.zeros(()), axes, to="varying")))


def _unaware_of_devices(axes: frozenset[str], step: Callable[..., Any], arguments: Any) -> Any:
    """Inside `shard_map`, each array's type says along which `axes` it varies. A kernel keeps no such account."""

    def unchecked(arguments: Any) -> Any:
        # With the check off, any operation gives a type that does not vary.
        return step(*_map_values(lambda array: jax.lax.select_n(False, array, array), arguments))

    return _varying_along(axes, _without_check(unchecked, arguments))


def _without_check(function: Callable[[Any], Any], arguments: Any) -> Any:
    """Call a function in a `shard_map` that takes over no axis, and only turns `check_vma` off."""
    whole = PartitionSpec()
    if jax.__version_info__ < (0, 12):
        return jax.shard_map(function, in_specs=whole, out_specs=whole, check_vma=False)(arguments)
    # Later, `jax.shard_map` refuses to make one, though its primitive still allows it.
    internals: Any = importlib.import_module("jax._src.shard_map")
    leaves, tree = jax.tree.flatten(arguments)

    def over_leaves(*leaves: Any) -> Any:
        results = internals.ft.flatten(function(jax.tree.unflatten(tree, leaves)))
        return results.with_aux((whole,) * len(results))

    return internals.shard_map_p.bind(
        *leaves,
        subfuns=(over_leaves,),
        mesh=jax.sharding.get_abstract_mesh(),
        in_specs=(whole,) * len(leaves),
        check_vma=False,
        newly_manual_axes=frozenset(),
        debug_info=internals.api_util.debug_info("shard_map", over_leaves, leaves, {}),
    ).unflatten()


def _varying_axes(array: Any) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying_along(axes: frozenset[str], arrays: Any) -> Any:
    def cast(array: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return _map_values(cast, arrays)


def _map_values(function: Callable[[Any], Any], arrays: Any) -> Any:
    """Pass over the gradients of integers, which hold no values."""
    return jax.tree.map(
        lambda array: array if jax.typeof(array).dtype == jax.dtypes.float0 else function(array), arrays
    )
