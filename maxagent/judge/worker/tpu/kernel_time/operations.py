"""The work of each operation on arrays in a kernel, and the layout of its result.

Each rule takes the equation, its operands and the chip. The `stage` and `latency` of the result that it returns are
what the operation adds to those of its operands.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from jax.extend.core import JaxprEqn

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES, WORD_BITS, registers
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.worker.tpu.arrays import shape_of
from maxagent.judge.worker.tpu.kernel_time.registers import VectorValue, element_bits
from maxagent.judge.worker.tpu.operation_work import elementwise_work, matmul_of_dot
from maxagent.kernels.hardware import TpuChip

# The cycles until a result is there, as published for a v5e.
_MATRIX_LATENCY, _CROSS_LANE_LATENCY = 125, 107
_SUBLANE_REDUCTION = 6  # It takes three rotations, each with an instruction that combines.

_Priced = tuple[VectorValue, Work]
_Rule = Callable[[JaxprEqn, list[VectorValue], TpuChip], _Priced]


def price(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    """The operation's result, and its work apart from loading its operands."""
    name = equation.primitive.name
    is_reduction = name.startswith("reduce_") or name in ("argmax", "argmin")
    if is_reduction and equation.params.get("axes") is not None:  # `reduce_precision` has none, and is elementwise.
        return _reduce(equation, operands[0])
    return _RULES.get(name, _elementwise)(equation, operands, chip)


def column_to_lanes(value: VectorValue) -> Work:
    """The work of laying a value's last axis along the lanes again, if a reduction left it as a column."""
    return Work(cross_lane=value.registers(WORD_BITS)) if value.is_column else Work()


def _repeat_across_lanes(value: VectorValue) -> Work:
    """The work of broadcasting a value along its last axis, if that has one element."""
    is_single_column = value.varies and value.extent[-1] == 1
    if is_single_column and not value.fills_lanes:
        return Work(cross_lane=value.registers(WORD_BITS))
    return Work()


def _elementwise(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    shape, bits = shape_of(equation.outvars[0]), element_bits(equation.outvars[0])
    arrays = [operand for operand in operands if len(operand.extent) == len(shape)]
    varying = [array for array in arrays if array.varies]
    extent = tuple(map(max, zip(*(array.extent for array in arrays), strict=True))) if arrays else shape
    is_column = bool(varying) and all(array.is_column for array in varying)
    result = VectorValue(extent, bits, is_column, fills_lanes=all(array.fills_lanes for array in varying))

    work = elementwise_work(equation, result.registers(WORD_BITS), chip)
    if not is_column:
        # Each operand must first take the result's layout.
        for array in arrays:
            work += column_to_lanes(array)
            if extent and extent[-1] > 1:
                work += _repeat_across_lanes(replace(array, is_column=False))
    computes_in_words = not chip.units.computes_in_bfloat16 and equation.primitive.name != "convert_element_type"
    if computes_in_words and bits < WORD_BITS:
        work.vector += result.registers()  # The result is packed again.
    return result, work


def _iota(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    shape, counting_axis = shape_of(equation.outvars[0]), equation.params["dimension"]
    extent = tuple(size if axis == counting_axis else 1 for axis, size in enumerate(shape))
    result = VectorValue(extent, fills_lanes=True)
    return result, Work(vector=result.registers())


def _broadcast(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    shape, source = shape_of(equation.outvars[0]), operands[0]
    trailing_axes = range(len(shape) - len(source.extent), len(shape))
    sizes = dict(zip(equation.params.get("broadcast_dimensions", trailing_axes), source.extent, strict=True))
    keeps_last_axis = len(shape) - 1 in sizes
    extent = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    result = VectorValue(extent, source.bits, fills_lanes=source.fills_lanes or not keeps_last_axis)

    work = Work()
    if keeps_last_axis:
        work += column_to_lanes(source)
    elif source.varies and not source.is_column:
        work.cross_lane += result.registers(WORD_BITS)  # Its lanes become rows.
    if shape[-1] > 1:
        work += _repeat_across_lanes(result)
        result = replace(result, fills_lanes=True)
    return result, work


def _reshape(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    before, after, source = shape_of(equation.invars[0]), shape_of(equation.outvars[0]), operands[0]
    result = VectorValue(after, source.bits)
    # A column lies in registers just as an array does whose last axis has one element.
    if source.is_column and after[-1:] == (1,):
        return replace(result, fills_lanes=source.fills_lanes), Work()
    if before == (*after, 1):
        return replace(result, is_column=True, fills_lanes=source.fills_lanes), Work()

    registers_before, registers_after = registers(before, source.bits), result.registers()
    keeps_last_axis = before[-1:] == after[-1:]
    if keeps_last_axis and registers_before == registers_after:
        return replace(result, is_in_memory=source.is_in_memory), Work()
    moved = max(registers_before, registers_after)
    if before and after and (keeps_last_axis or before[-1] % LANES == after[-1] % LANES == 0):
        return result, Work(loads=moved, stores=moved)  # Whole rows of registers move, by strided loads and stores.
    return result, Work(cross_lane=moved, vector=moved)


def _transpose(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    order, source = list(equation.params["permutation"]), operands[0]
    result = VectorValue(tuple(source.extent[axis] for axis in order), source.bits)
    moved = max(source.registers(), result.registers())
    lane_axis, sublane_axis = len(order) - 1, len(order) - 2
    if order[-2:] == [lane_axis, sublane_axis]:
        return replace(result, is_transposed=True, latency=_CROSS_LANE_LATENCY), Work()  # It is charged on use.
    if order[-1] != lane_axis:
        return replace(result, latency=_CROSS_LANE_LATENCY), Work(cross_lane=moved)
    if len(order) > 1 and order[-2] != sublane_axis:
        return result, Work(loads=moved, stores=moved)
    return result, Work()


def _cut_or_join(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    """Whole registers are only renamed. Parts of them are rotated and merged."""
    result = VectorValue(shape_of(equation.outvars[0]), element_bits(equation.outvars[0]))
    moved = sum(registers(shape_of(variable), result.bits) for variable in equation.outvars)
    offsets: list[list[int]] = [[], [], *_offsets_by_axis(equation)]  # It may have fewer than two axes.
    row_offsets, lane_offsets = offsets[-2:]
    if any(offset % LANES for offset in lane_offsets):
        return result, Work(cross_lane=moved, vector=moved)
    if any(offset % SUBLANES for offset in row_offsets):
        return result, Work(vector=2 * moved)
    if equation.primitive.name == "slice":
        return replace(result, is_in_memory=operands[0].is_in_memory), Work()
    return result, Work()


def _offsets_by_axis(equation: JaxprEqn) -> list[list[int]]:
    """For each axis, the distances that must be whole tiles if no register is to be cut."""
    name, params = equation.primitive.name, equation.params
    if name == "slice":
        starts = params["start_indices"]
        strides = params["strides"] or [1] * len(starts)
        return [[start, stride - 1] for start, stride in zip(starts, strides, strict=True)]
    if name in ("split", "unstack"):
        whole, pieces = shape_of(equation.invars[0]), [shape_of(piece) for piece in equation.outvars]
    else:
        whole, pieces = shape_of(equation.outvars[0]), [shape_of(piece) for piece in equation.invars]
    same_rank = [piece for piece in pieces if len(piece) == len(whole)]
    return [[piece[axis] for piece in same_rank if piece[axis] != size] for axis, size in enumerate(whole)]


def _shuffle(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    result = VectorValue(shape_of(equation.outvars[0]), operands[0].bits)
    moved, lane_axis = result.registers(), len(result.extent) - 1
    if equation.params.get("axis", lane_axis) != lane_axis:
        return result, Work(vector=2 * moved)
    return replace(result, latency=_CROSS_LANE_LATENCY), Work(cross_lane=moved, vector=moved)


def _reduce(equation: JaxprEqn, source: VectorValue) -> _Priced:
    """Registers are first combined with each other, then each one's sublanes, and then its lanes."""
    shape, axes = shape_of(equation.invars[0]), equation.params["axes"]
    if source.is_column:
        shape = (*shape, 1)
    reduces_lanes, reduces_sublanes = len(shape) - 1 in axes, len(shape) - 2 in axes
    passes = 3 if equation.primitive.name.startswith("arg") else 1  # A comparison, and a choice of value and index.
    result = VectorValue(shape_of(equation.outvars[0]), is_column=source.is_column or reduces_lanes, stage=1)

    work = Work(vector=passes * registers(shape))
    if reduces_sublanes:
        work.vector += passes * _SUBLANE_REDUCTION * result.registers()
    if reduces_lanes:
        work.cross_lane += passes * result.registers()
        result = replace(result, fills_lanes=True, latency=_CROSS_LANE_LATENCY)
    return result, work


def _dot(equation: JaxprEqn, operands: list[VectorValue], chip: TpuChip) -> _Priced:
    (left_axes, right_axes), _ = equation.params["dimension_numbers"]
    left_shape, right_shape = (shape_of(variable) for variable in equation.invars)
    left, right = operands
    matmul = matmul_of_dot(equation)
    # Contracting the right operand's last axis transposes it, which undoes a transpose that is still to be paid for.
    contracts_right_lanes = len(right_shape) - 1 in right_axes
    work = matmul.work(chip, transposes_right=contracts_right_lanes != right.is_transposed)

    # The left operand passes once for each tile of columns. Its first load is charged like that of any operand.
    left_registers = registers(left_shape, left.bits)
    column_tiles = math.ceil(matmul.columns / chip.units.matrix_side)
    work.loads += (column_tiles - 1) * left_registers

    latency = _MATRIX_LATENCY
    transposes_left = bool(left_axes) and len(left_shape) - 1 not in left_axes
    if transposes_left:
        work.cross_lane += left_registers
        latency += _CROSS_LANE_LATENCY
    result = equation.outvars[0]
    return VectorValue(shape_of(result), element_bits(result), stage=1, latency=latency), work


_RULES: dict[str, _Rule] = {
    "dot_general": _dot,
    "iota": _iota,
    "transpose": _transpose,
    **dict.fromkeys(("broadcast_in_dim", "broadcast_to"), _broadcast),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("slice", "split", "concatenate", "pad", "tile", "stack", "unstack"), _cut_or_join),
    **dict.fromkeys(("roll", "gather"), _shuffle),
}
