"""Evolved kernels, each standing in for some plain JAX.

A kernel is used only where that code traces to exactly the operations and constants for which it was checked, at sizes
within the checked range, and only on its own kind of device. Anywhere else the plain code runs. So it does under
differentiation, unless the kernel has a backward pass. Set FAST_KERNELS=0 to switch them all off.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from . import batches
from .batches import BatchAxes, Function
from .matching import Trace, describe
from .rollback import forbidding_changes


class Size(NamedTuple):
    """An axis of one of a kernel's inputs, and the multiples of `step` between which the kernel was checked."""

    input: int
    axis: int
    smallest: int
    largest: int
    step: int = 1

    def allows(self, length: int) -> bool:
        return self.smallest <= length <= self.largest and length % self.step == 0


class Checked(NamedTuple):
    """What a kernel may stand in for.

    `traces` has each structure that the plain code may trace to, with a function from the `sizes` to its numbers. The
    kernel computes those of the code's results that `outputs` lists. With `batch_axes`, the first size is the batch.
    """

    traces: Mapping[str, Callable[..., Sequence[float]]]
    sizes: Sequence[Size]
    outputs: Sequence[int]
    batch_axes: BatchAxes | None = None
    has_backward: bool = False


class _Plan(NamedTuple):
    """The mesh's axes over which a batch is divided, or None without a mesh, and the pieces of each device's part."""

    batch_over: tuple[str, ...] | None
    pieces: int


class Kernel:
    """A kernel that stands in for plain code. Call it with that code in a lambda, or decorate with its `method`.

    With `interprets`, it runs on a CPU whatever its device, as a test needs. `uses` counts the calls that it took.
    """

    def __init__(self, function: Callable[..., Any], checked: Checked, platform: str, device_kind: str | None) -> None:
        self.interprets = platform == "cpu"
        self.uses = 0
        self._function = function
        self._checked = checked
        self._platform = platform
        self._kind = device_kind
        self._compiled: dict[Any, Function] = {}

    def __call__(self, plain: Callable[[], Any]) -> Any:
        is_other_chip = self._kind and jax.default_backend() != "cpu" and jax.devices()[0].device_kind != self._kind
        if is_other_chip or os.environ.get("FAST_KERNELS") == "0":
            return plain()
        try:
            with forbidding_changes(plain):
                traced, outputs = jax.make_jaxpr(plain, return_shape=True)()
            trace = describe(traced)
            plan = self._plan(traced) if self._is_known(trace, self._lengths(traced)) else None
        except Exception:  # It changes state, say. If it is at fault, it raises again below.
            plan = None
        if plan is None:
            return plain()
        self.uses += 1
        return jax.tree.unflatten(jax.tree.structure(outputs), self._results(traced, trace, plan))

    def method(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator by which the kernel stands in for a whole method."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return self(lambda: function(*args, **kwargs))

        return call

    def _lengths(self, traced: ClosedJaxpr) -> list[int]:
        return [traced.consts[size.input].shape[size.axis] for size in self._checked.sizes]

    def _is_known(self, trace: Trace, lengths: list[int]) -> bool:
        numbers_at = self._checked.traces.get(trace.structure)
        return numbers_at is not None and trace.has_numbers(numbers_at, lengths)

    def _plan(self, traced: ClosedJaxpr) -> _Plan | None:
        """How to divide the batch so that the kernel gets only sizes within its range. None if there is no way."""
        sizes, lengths, mesh = self._checked.sizes, self._lengths(traced), batches.mesh_of(traced.consts)
        mesh_axes, mapped_axes = batches.compilers_axes(mesh), batches.axes_taken_by_vmap()
        if mapped_axes & set(mesh.explicit_axes):
            return None  # JAX lets no `shard_map` take over such an axis.
        is_on_several_devices = any(mesh.shape[name] > 1 for name in mesh_axes)
        if self._checked.batch_axes is None:
            is_in_range = all(map(Size.allows, sizes, lengths))
            return _Plan(() if mesh_axes else None, 1) if is_in_range and not is_on_several_devices else None
        if not all(map(Size.allows, sizes[1:], lengths[1:])):
            return None
        batch, batch_over = lengths[0], []
        for name in [name for name in mesh_axes if name not in mapped_axes]:
            if batch % (mesh.shape[name] * sizes[0].step) == 0 and batch // mesh.shape[name] >= sizes[0].smallest:
                batch_over.append(name)
                batch //= mesh.shape[name]
        for piece in range(min(batch, sizes[0].largest), sizes[0].smallest - 1, -1):
            if batch % piece == 0 and sizes[0].allows(piece):
                return _Plan(tuple(batch_over) if mesh_axes else None, batch // piece)
        return None

    def _results(self, traced: ClosedJaxpr, trace: Trace, plan: _Plan) -> list[Any]:
        """All the plain code's results, with the kernel's among them."""
        jaxpr, arrays, places = traced.jaxpr, traced.consts, self._checked.outputs
        kernels_part = jaxpr.replace(outvars=[jaxpr.outvars[place] for place in places])
        exact = functools.partial(_evaluate, kernels_part)
        key = self.interprets, plan, trace, batches.mesh_of(arrays), *map(jax.typeof, arrays)
        if key not in self._compiled:  # Or each call outside `jit` would compile the kernel again.
            fast = self._dividing(plan, [variable.aval for variable in kernels_part.outvars])
            self._compiled[key] = jax.jit(functools.partial(self._forward, exact, fast))
        kernel = self._compiled[key]
        if not self._checked.has_backward:
            # This is not kept, since two calls that trace alike may have different custom gradients.
            kernel = jax.custom_jvp(kernel)
            kernel.defjvp(functools.partial(jax.jvp, exact))
        results = dict(zip(places, kernel(*arrays), strict=True))
        if len(results) == len(jaxpr.outvars):
            return list(results.values())
        # Under `jit` the others, such as attention's weights, cost nothing if the model does not use them.
        return [results.get(place, result) for place, result in enumerate(_evaluate(jaxpr, *arrays))]

    def _dividing(self, plan: _Plan, results: list[Any]) -> Function:
        """The kernel, as a function of the whole batch."""
        kernel = batches.in_both_passes(lambda *arrays: jax.tree.leaves(self._function(*arrays)), self._running_here)
        if axes := self._checked.batch_axes:
            kernel = batches.in_pieces(kernel, axes, plan.pieces)
        return kernel if plan.batch_over is None else batches.on_each_device(kernel, axes, plan.batch_over, results)

    def _running_here(self) -> Any:
        return pltpu.force_tpu_interpret_mode(True) if self.interprets else contextlib.nullcontext()  # type: ignore[arg-type]

    def _forward(self, exact: Function, fast: Function, *arrays: Any) -> list[Any]:
        """Run the kernel if the program is compiled for its platform, and else the `exact` plain code."""
        platform = "cpu" if self.interprets else self._platform
        # Both branches would keep what either needs for its backward pass, so the plain one must need nothing.
        return jax.lax.platform_dependent(*arrays, default=jax.checkpoint(exact), **{platform: fast})


def _evaluate(jaxpr: Jaxpr, *arrays: Any) -> list[Any]:
    return list(jaxpr_as_fun(ClosedJaxpr(jaxpr, arrays))())
