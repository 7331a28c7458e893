"""How a kernel's values lie in the vector registers, and the loads, spills and fills that using them takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.judge.cost_model.tpu import tiling
from maxagent.judge.cost_model.tpu.tiling import VECTOR_REGISTERS, WORD_BITS
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.worker.jaxpr.jaxprs import is_reference
from maxagent.judge.worker.tpu.arrays import Shape, bits_of, dtype_of, shape_of


@dataclass(frozen=True, eq=False)
class VectorValue:
    """An array in a kernel, with its layout in registers and the time at which it is computed."""

    extent: Shape  # Its shape, with 1 for each axis along which it only repeats.
    bits: int = WORD_BITS
    is_column: bool = False  # Its last axis was reduced away, and each element still takes a row of a register.
    fills_lanes: bool = False  # It is a single column that is already repeated across the lanes.
    is_in_memory: bool = False  # Loading it again is as good as keeping it.
    is_transposed: bool = False  # The transpose is paid for on use, since the matrix units can do it for free.
    stage: int = 0  # How many products and reductions lie before it. Values of one stage are computed together.
    latency: int = 0  # The cycles of waiting on the longest path to it.

    @classmethod
    def in_memory(cls, variable: Any) -> "VectorValue":
        """The value of a jaxpr's variable that has yet to be loaded. A reference itself counts as a scalar."""
        return cls(() if is_reference(variable) else shape_of(variable), element_bits(variable), is_in_memory=True)

    @property
    def varies(self) -> bool:
        """Whether it is more than one element that is repeated."""
        return math.prod(self.extent) > 1

    def registers(self, bits: int | None = None) -> int:
        """How many registers it takes, or would take if its elements had `bits`."""
        shape = (*self.extent, 1) if self.is_column else self.extent
        return tiling.registers(shape, bits or self.bits)


def element_bits(variable: Any) -> int:
    """The width of a variable's elements in a register. A scalar or a reference takes a word."""
    if is_reference(variable) or not shape_of(variable):
        return WORD_BITS
    return bits_of(dtype_of(variable))


class RegisterFile:
    """The registers during one basic block. Each method returns the work that it newly takes."""

    def __init__(self) -> None:
        self._spilled: set[VectorValue] = set()
        self._transposed: set[VectorValue] = set()
        self._used_in_stage: set[tuple[VectorValue, int]] = set()

    def use(self, value: VectorValue, stage: int) -> Work:
        """Bring an operand into registers. One that outlasts its own stage and is large passes through VMEM."""
        work = self.finish_transpose(value)
        if not value.extent or (value, stage) in self._used_in_stage:
            return work
        self._used_in_stage.add((value, stage))
        if value.is_in_memory:
            return work + Work(loads=value.registers())
        if stage > value.stage and _is_too_large_to_keep(value):
            return work + Work(fills=value.registers()) + self._spill(value)
        return work

    def hand_over(self, values: Sequence[VectorValue]) -> Work:
        """Leave values for another basic block to use."""
        work = Work()
        for value in set(values) - self._spilled:
            work += self.finish_transpose(value)
            if not value.is_in_memory and _is_too_large_to_keep(value):
                work += self._spill(value)
        return work

    def finish_transpose(self, value: VectorValue) -> Work:
        """Carry out the value's transpose, if it has one that is not yet paid for."""
        if not value.is_transposed or value in self._transposed:
            return Work()
        self._transposed.add(value)
        *leading, rows, columns = value.extent
        registers_before = tiling.registers((*leading, columns, rows), value.bits)
        return Work(cross_lane=max(value.registers(), registers_before))

    def waive_transpose(self, value: VectorValue) -> None:
        """Note that a matrix unit takes the value, and transposes it as it loads it."""
        self._transposed.add(value)

    def _spill(self, value: VectorValue) -> Work:
        if value in self._spilled:
            return Work()
        self._spilled.add(value)
        return Work(spills=value.registers())


def _is_too_large_to_keep(value: VectorValue) -> bool:
    return value.registers() > VECTOR_REGISTERS // 2
