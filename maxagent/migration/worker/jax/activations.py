"""An estimate of a model's activations, from its trace. XLA fuses some of them away, and keeps copies of others."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax import nnx

from maxagent.migration.worker.jax.arrays import is_float
from maxagent.migration.worker.jax.axis_flow import AxisFlow, Value


class _Bytes(NamedTuple):
    """The sizes of some arrays, by the length of the axis that `tensor` may split. That is 1 if they have none."""

    by_length: frozenset[tuple[int, int]] = frozenset()

    def on(self, tensor: int) -> float:
        return sum(size / math.gcd(length, tensor) for length, size in self.by_length)


_NO_BYTES = _Bytes()


@dataclass(frozen=True)
class Activations:
    """What a call returns, what it saves for the backward pass, and the arrays of each of its operations."""

    returned: _Bytes = _NO_BYTES
    saved: _Bytes = _NO_BYTES
    operations: frozenset[_Bytes] = frozenset()

    def on(self, tensor: int) -> tuple[float, float]:
        """The bytes for the forward pass, and those saved besides, on a device of a `tensor` axis of this size."""
        largest = max((operation.on(tensor) for operation in self.operations), default=0)
        return self.returned.on(tensor) + largest, self.saved.on(tensor)


def trace_activations(model: Any, arguments: Any, mesh_axes: Mapping[str, Sequence[str | None]]) -> Activations:
    """Trace a call in train mode. `mesh_axes` has, by each parameter's path, the mesh axes that its own wish for."""
    leaves, structure = jax.tree.flatten(arguments)
    inputs = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    parameters = dict(model.named_parameters())

    def call(arrays: list[jax.Array], inputs: dict[int, jax.Array]) -> list[jax.Array]:
        copy = nnx.clone(model)
        copy.train(True)
        own = dict(copy.named_parameters())
        for path, array in zip(parameters, arrays, strict=True):
            own[path].set_value(array)
        args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | inputs).values())
        outputs = jax.tree.leaves(copy(*args, **kwargs))
        return [output for output in outputs if isinstance(output, jax.Array) and is_float(output)]

    def forward_pass(arrays: list[jax.Array], inputs: dict[int, jax.Array]) -> tuple[list[Any], list[Any]]:
        outputs, pull_back = jax.vjp(lambda arrays: call(arrays, inputs), arrays)
        return outputs, jax.tree.leaves(pull_back)

    arrays = [parameter[...] for parameter in parameters.values()]
    program, (outputs, _) = jax.make_jaxpr(forward_pass, return_shape=True)(arrays, inputs)
    weights = [Value.fresh(array, from_parameters=True) for array in arrays]
    flow = AxisFlow()
    results = flow.follow(program, [*weights, *(Value.fresh(array, from_inputs=True) for array in inputs.values())])

    wishes = (zip(weight.axes, mesh_axes[path], strict=False) for path, weight in zip(parameters, weights, strict=True))
    split_axes = flow.with_factors({axis.root for pairs in wishes for axis, wish in pairs if wish == "tensor"})

    def size(values: Sequence[Value]) -> _Bytes:
        sizes: Counter[int] = Counter()
        for value in {id(value): value for value in values if value.from_inputs}.values():
            lengths = (length for axis, length in zip(value.axes, value.shape, strict=True) if axis.root in split_axes)
            sizes[next(lengths, 1)] += math.prod(value.shape) * value.itemsize
        return _Bytes(frozenset(sizes.items()))

    returned, saved = results[: len(outputs)], results[len(outputs) :]
    return Activations(size(returned), size(saved), frozenset(map(size, flow.operations)))
