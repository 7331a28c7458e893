"""The bytes that one device of a slice must send to the others."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from maxagent.judge.worker.jaxpr.jaxprs import byte_count

# How many times a device sends all but its own share of its operands. An all-reduce scatters, and then gathers.
_ROUNDS = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), 2),
    **dict.fromkeys(("all_to_all", "reduce_scatter"), 1),
}


def sent_bytes(equation: JaxprEqn, devices: int) -> float | None:
    """What each device sends for a collective operation, or None if the equation is not one."""
    name, operand_bytes = equation.primitive.name, sum(map(byte_count, equation.invars))
    groups = equation.params.get("axis_index_groups")
    group_size = len(groups[0]) if groups else devices
    if name in _ROUNDS:
        return _ROUNDS[name] * operand_bytes * (1 - 1 / group_size)
    if name.startswith("all_gather"):
        return operand_bytes * (group_size - 1)
    if name == "ragged_all_to_all":
        return byte_count(equation.invars[0]) * (1 - 1 / group_size)
    return operand_bytes if name in ("ppermute", "psend") else None


def resharded_bytes(shard_map: JaxprEqn, devices: int) -> float:
    """What each device sends to bring a `shard_map`'s operands into its sharding, and its results back out.

    Outside it, each array is split along its first axis if that divides, as `slices.jit_on_devices` arranges.
    """
    total = 0.0
    for variable, spec in zip(shard_map.invars, shard_map.params["in_specs"], strict=True):
        inner_axis = _split_axis(spec)
        if _is_split_outside(variable, devices) and inner_axis != 0:
            total += _exchanged_bytes(variable, devices, ends_replicated=inner_axis is None)
    for variable, spec in zip(shard_map.outvars, shard_map.params["out_specs"], strict=True):
        if _split_axis(spec) not in (None, 0):
            total += _exchanged_bytes(variable, devices, ends_replicated=not _is_split_outside(variable, devices))
    return total


def _exchanged_bytes(variable: Any, devices: int, *, ends_replicated: bool) -> float:
    """A split array is replicated by an all-gather, and split along another axis by an all-to-all."""
    gathered = byte_count(variable) * (1 - 1 / devices)
    return gathered if ends_replicated else gathered / devices


def _is_split_outside(variable: Any, devices: int) -> bool:
    shape = variable.aval.shape
    return bool(shape) and shape[0] % devices == 0 and math.prod(shape) > 0


def _split_axis(partition_spec: Any) -> int | None:
    return next((axis for axis, mesh_axes in enumerate(partition_spec) if mesh_axes), None)
