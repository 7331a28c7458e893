"""Naming the axes of a model's parameters by what a traced call does with them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from maxagent.migration.protocol.axes import ParameterAxes
from maxagent.migration.worker.jax.axis_flow import Axis, AxisFlow, Projection, Use, Value

# The uses that settle a name, the strongest first. The residual stream may also come out of a convolution, and be in a
# product of activations.
_NAME_BY_USE: dict[Use, str] = {
    "residual": "embed",
    "looked_up": "vocab",
    "embedding": "embed",
    "window": "window",
    "in_channels": "in_channels",
    "out_channels": "out_channels",
    "stacked": "expert",
}


def infer_axes(model: Any, call: Callable[[Any, list[jax.Array]], Any], inputs: list[jax.Array]) -> ParameterAxes:
    """Trace `call(model, inputs)`, which costs little if it is jitted and has been traced before."""

    def traced(arrays: list[jax.Array], inputs: list[jax.Array]) -> None:
        copy = nnx.clone(model)
        for path, parameter in copy.named_parameters():
            parameter.set_value(arrays[places[path]])
        call(copy, inputs)

    parameters = dict(model.named_parameters())
    places = {path: place for place, path in enumerate(parameters)}
    program = jax.make_jaxpr(traced)([parameter[...] for parameter in parameters.values()], inputs)

    weights = {id(parameter): Value.fresh(parameter, from_parameters=True) for parameter in parameters.values()}
    flow = AxisFlow()
    flow.follow(program, [*weights.values(), *(Value.fresh(array, from_inputs=True) for array in inputs)])
    names = _names(list(weights.values()), flow.projections)
    return {
        key: tuple(names.get(axis.root) for axis in weights[id(variable)].axes)
        for key, variable in model.state_dict().items()  # It has a tied weight under each of its names.
        if id(variable) in weights
    }


def _names(weights: Sequence[Value], projections: Sequence[Projection]) -> dict[Axis, str]:
    """The name of each axis that has one, by its root."""
    lengths = {axis.root: length for weight in weights for axis, length in zip(weight.axes, weight.shape, strict=True)}
    names: dict[Axis, str] = {}
    for axis in lengths:
        if name := next((name for use, name in _NAME_BY_USE.items() if use in axis.uses), None):
            names[axis] = name
    vocabularies = {lengths[axis] for axis, name in names.items() if name == "vocab"}

    # Products alternate between leaving the stream, column-parallel, and returning to it, row-parallel.
    for projection in projections:
        source, target = names.setdefault(projection.source.root, "embed"), projection.target.root
        if target in names:
            continue
        if "attended" in target.uses:
            names[target] = "heads"
        elif "contracted" not in target.uses and lengths.get(target) in vocabularies:
            names[target] = "vocab"  # A head that is not tied to the table.
        elif source in ("mlp", "heads"):
            names[target] = "embed"
        elif "contracted" in target.uses:
            names[target] = "mlp"
    return names
