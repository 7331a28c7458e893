"""The values that a kernel must hold in VMEM because they outlast the vector registers.

Mosaic unrolls every operation into registers and then schedules them, so a chain of elementwise operations and products
runs a register at a time and holds nothing. A value is held whole only while something waits for all of it:

- One that feeds a reduction or a product and is needed again with that result, as the scores of a softmax are.
- One that is carried by a loop, or is computed before a loop or a branch and used in or after it.

What is loaded, converted or broadcast is made again where it is needed. The compiler may spill more than this.
"""

import itertools
from collections.abc import Container
from dataclasses import dataclass

import jax.numpy as jnp

from maxagent.judge.cost_model.tpu.tiling import REGISTER_BYTES, VECTOR_REGISTERS, tiled_bytes
from maxagent.judge.worker.tpu.arrays import bits_of, is_numeric
from maxagent.judge.worker.tpu.rules.kernel_body import LOADS, Body, Operation, Value

_WAIT_FOR_ALL = frozenset({"dot_general", "reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"})
_VIEWS = frozenset({"reshape", "squeeze", "slice", "transpose", "convert_element_type", "bitcast"})
_BROADCASTS = frozenset({"broadcast_in_dim", "tile"})


@dataclass(frozen=True)
class Peak:
    """The values that are held together when they take the most room."""

    values: tuple[Value, ...] = ()

    @property
    def total_bytes(self) -> int:
        return sum(map(_bytes, self.values))

    @property
    def spilled_bytes(self) -> int:
        """What the registers cannot hold of them."""
        return max(0, self.total_bytes - VECTOR_REGISTERS * REGISTER_BYTES)

    @property
    def largest(self) -> Value:
        return max(self.values, key=_bytes)


def peak_of(body: Body) -> Peak:
    """The peak of a body, with what its branches and loops hold."""
    if not body.operations:
        return Peak()
    live_ranges = _live_ranges(body)
    changes = [0] * (len(body.operations) + 1)
    for value, positions in live_ranges.items():
        changes[positions.start] += _bytes(value)
        changes[positions.stop] -= _bytes(value)
    held_bytes = itertools.accumulate(changes)
    inner_peaks = [_inner_peak(operation) for operation in body.operations]
    totals = [held + inner.total_bytes for held, inner in zip(held_bytes, inner_peaks, strict=False)]

    fullest = totals.index(max(totals))
    held_values = [value for value, positions in live_ranges.items() if fullest in positions]
    return Peak((*held_values, *inner_peaks[fullest].values))


def _inner_peak(operation: Operation) -> Peak:
    """The largest peak of the operation's own bodies, with what they carry."""
    peaks = [Peak((*filter(_takes_room, body.arguments), *peak_of(body).values)) for body in operation.bodies]
    return max(peaks, key=lambda peak: peak.total_bytes, default=Peak())


def _live_ranges(body: Body) -> dict[Value, range]:
    """For each value that is held, the positions of the body's operations during which it is.

    A value's phase counts the waits on the longest path to it. One that is used in two phases is held in between.
    """
    phases: dict[Value, int] = {}
    first_use_phases: dict[Value, int] = {}
    starts: dict[Value, int] = {}  # Only for the values that are computed here, and cannot cheaply be made again.
    live_ranges: dict[Value, range] = {}
    last_control_flow = -1
    for position, operation in enumerate(body.operations):
        phase = max((phases.get(operand, 0) for operand in operation.operands), default=0)
        for operand in operation.operands:
            if operand not in starts:
                continue
            if any(operand in inner.closed_over for inner in operation.bodies):
                live_ranges[operand] = range(starts[operand], position + 1)
                continue
            was_used_in_earlier_phase = first_use_phases.setdefault(operand, phase) < phase
            if was_used_in_earlier_phase or starts[operand] <= last_control_flow:
                live_ranges[operand] = range(starts[operand], position)
        if operation.bodies:
            last_control_flow = position
        for result in operation.results:
            phases[result] = phase + 1 if operation.name in _WAIT_FOR_ALL else phase
            if _takes_room(result) and not result.is_static and not _is_made_again(operation, starts):
                starts[result] = position + 1
    return live_ranges


def _is_made_again(operation: Operation, computed: Container[Value]) -> bool:
    """Whether the compiler repeats the operation where its result is needed, in place of keeping that."""
    if operation.name == "reshape" and _moves_across_lanes(operation):
        return False
    is_view_of_memory = operation.name in _VIEWS and operation.operands[0] not in computed
    return is_view_of_memory or operation.name in LOADS or operation.name in _BROADCASTS


def _moves_across_lanes(reshape: Operation) -> bool:
    return reshape.operands[0].shape[-1:] != reshape.results[0].shape[-1:]


def _takes_room(value: Value) -> bool:
    """Masks are left out: they are usually made from an iota, and are cheaper to make again than to keep."""
    return value.is_array and is_numeric(value.dtype) and value.dtype != jnp.bool_


def _bytes(value: Value) -> int:
    return tiled_bytes(value.shape, bits_of(value.dtype))
