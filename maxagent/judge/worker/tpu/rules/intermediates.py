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

from maxagent.judge.worker.tpu.rules import tiling
from maxagent.judge.worker.tpu.rules.dataflow import LOADS, Body, Operation, Value

_REGISTER_FILE_BYTES = 64 * 4096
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
        return max(0, self.total_bytes - _REGISTER_FILE_BYTES)

    @property
    def largest(self) -> Value:
        return max(self.values, key=_bytes)


def peak_of(body: Body) -> Peak:
    spans = _held_spans(body)
    changes = [0] * (len(body.operations) + 1)
    for value, (first, last) in spans.items():
        changes[first] += _bytes(value)
        changes[last] -= _bytes(value)
    inner = [_inner_peak(operation) for operation in body.operations]
    totals = [held + peak.total_bytes for held, peak in zip(itertools.accumulate(changes), inner, strict=False)]
    if not totals:
        return Peak()
    worst = totals.index(max(totals))
    return Peak((*(value for value, (first, last) in spans.items() if first <= worst < last), *inner[worst].values))


def _inner_peak(operation: Operation) -> Peak:
    peaks = [Peak((*filter(_takes_room, body.arguments), *peak_of(body).values)) for body in operation.bodies]
    return max(peaks, key=lambda peak: peak.total_bytes, default=Peak())


def _held_spans(body: Body) -> dict[Value, tuple[int, int]]:
    """For each value that is held, from which of the body's operations up to which.

    A value's phase counts the waits on the longest path to it. One that is used in two phases is held in between.
    """
    phases: dict[Value, int] = {}
    births: dict[Value, int] = {}  # Of the values that are computed here, and cannot cheaply be made again.
    first_phases: dict[Value, int] = {}
    spans: dict[Value, tuple[int, int]] = {}
    last_region = -1
    for position, operation in enumerate(body.operations):
        phase = max((phases.get(operand, 0) for operand in operation.operands), default=0)
        for operand in filter(births.__contains__, operation.operands):
            if any(operand in inner.closed_over for inner in operation.bodies):
                spans[operand] = births[operand], position + 1
            elif phase > first_phases.setdefault(operand, phase) or births[operand] <= last_region:
                spans[operand] = births[operand], position
        if operation.bodies:
            last_region = position
        for result in operation.results:
            phases[result] = phase + (1 if operation.name in _WAIT_FOR_ALL else 0)
            if _takes_room(result) and not result.is_static and not _is_made_again(operation, births):
                births[result] = position + 1
    return spans


def _is_made_again(operation: Operation, computed: Container[Value]) -> bool:
    if operation.name == "reshape" and _moves_across_lanes(operation):
        return False
    is_view = operation.name in _VIEWS and operation.operands[0] not in computed
    return is_view or operation.name in LOADS or operation.name in _BROADCASTS


def _moves_across_lanes(reshape: Operation) -> bool:
    return reshape.operands[0].shape[-1:] != reshape.results[0].shape[-1:]


def _takes_room(value: Value) -> bool:
    """Masks are left out: they are usually made from an iota, and are cheaper to make again than to keep."""
    return value.is_array and tiling.is_numeric(value.dtype) and value.dtype != jnp.bool_


def _bytes(value: Value) -> int:
    return tiling.tiled_bytes(value.shape, value.dtype)
