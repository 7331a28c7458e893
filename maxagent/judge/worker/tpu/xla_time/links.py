"""What a device of a slice must send to the others."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from maxagent.judge.worker.jaxpr.jaxprs import byte_count

# In units of all but a device's own share of its operands.
_PASSES = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), 2),
    **dict.fromkeys(("all_to_all", "reduce_scatter"), 1),
}


def sent_bytes(equation: JaxprEqn, devices: int) -> float | None:
    """None unless it is a collective."""
    name, held = equation.primitive.name, sum(map(byte_count, equation.invars))
    groups = equation.params.get("axis_index_groups")
    size = len(groups[0]) if groups else devices
    if name in _PASSES:
        return _PASSES[name] * held * (1 - 1 / size)
    if name.startswith("all_gather"):
        return held * (size - 1)
    if name == "ragged_all_to_all":
        return byte_count(equation.invars[0]) * (1 - 1 / size)
    return held if name in ("ppermute", "psend") else None


def resharded_bytes(shard_map: JaxprEqn, devices: int) -> float:
    """Outside a `shard_map`, each array is split along its first axis if that divides. See `slices.jit_on_devices`."""
    total = 0.0
    for variable, spec in zip(shard_map.invars, shard_map.params["in_specs"], strict=True):
        if _is_split(variable, devices) and (axis := _split_axis(spec)) != 0:
            total += byte_count(variable) * (1 - 1 / devices) / (1 if axis is None else devices)
    for variable, spec in zip(shard_map.outvars, shard_map.params["out_specs"], strict=True):
        if _split_axis(spec):
            total += byte_count(variable) * (1 - 1 / devices) / (devices if _is_split(variable, devices) else 1)
    return total


def _is_split(variable: Any, devices: int) -> bool:
    shape = variable.aval.shape
    return bool(shape) and shape[0] % devices == 0 and math.prod(shape) > 0


def _split_axis(spec: Any) -> int | None:
    return next((axis for axis, names in enumerate(spec) if names), None)
