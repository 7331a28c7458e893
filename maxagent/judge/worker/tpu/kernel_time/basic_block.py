"""The work of a stretch of a kernel that has no branch, as Mosaic would issue it register by register."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.worker.jaxpr.jaxprs import inner_jaxprs, is_reference
from maxagent.judge.worker.tpu import arithmetic
from maxagent.judge.worker.tpu.arithmetic import Product
from maxagent.judge.worker.tpu.units import LANES, SUBLANES, Work, bits_of, registers
from maxagent.kernels.hardware import TpuChip

_REGISTER_FILE = 64
# Cycles until a result is there, as published for a v5e.
_MATRIX_LATENCY, _CROSS_LANE_LATENCY = 125, 107
_SUBLANE_REDUCTION = 6  # Three rotations, each with its combining step.
_CONTROL_FLOW = ("cond", "scan", "while")
_FREE = frozenset("multiple_of stop_gradient copy bitcast bitcast_convert_type debug_print debug_callback".split())


@dataclass(frozen=True, eq=False)
class _Value:
    """How an array lies in registers.

    `extent` is its shape, with 1 for each axis along which it only repeats. A `column` has had its last axis reduced
    away, and still takes a row of a register for each element.
    """

    extent: tuple[int, ...]
    bits: int = 32
    is_column: bool = False
    fills_lanes: bool = False  # A single column that is already repeated across the lanes.
    is_in_memory: bool = False  # Loading it again is as good as keeping it.
    is_transposed: bool = False  # Which is paid for when it is used, since the matrix units can do it themselves.
    stage: int = 0  # How many products and reductions lie before it. Values of one stage are computed together.
    ready: int = 0  # The cycles of latency before it.

    def registers(self, bits: int | None = None) -> int:
        return registers((*self.extent, 1) if self.is_column else self.extent, bits or self.bits)


class StraightCode:
    """Calls are followed. `bodies` are the branches and loop bodies that it leads to, by their places."""

    def __init__(self, jaxpr: Jaxpr, place: str, chip: TpuChip, fitted: FittedConstants) -> None:
        self.work, self.latency = Work(), 0
        self.bodies: dict[str, Jaxpr] = {}
        self._chip, self._fitted = chip, fitted
        self._computed: dict[Any, list[_Value]] = {}
        self._spilled: set[_Value] = set()
        self._transposed: set[_Value] = set()
        self._filled: set[tuple[_Value, int]] = set()
        self._leave(self._follow(jaxpr, place, {}))

    def _follow(self, jaxpr: Jaxpr, place: str, values: dict[Any, _Value]) -> list[_Value]:
        def value_of(variable: Any) -> _Value:
            if isinstance(variable, Literal):
                return self._computed.setdefault(repr(variable.val), [_in_memory(variable)])[0]
            if variable not in values:
                values[variable] = _in_memory(variable)
            return values[variable]

        for index, equation in enumerate(jaxpr.eqns):
            operands, inner = [value_of(variable) for variable in equation.invars], inner_jaxprs(equation)
            if equation.primitive.name in _CONTROL_FLOW:
                self.bodies |= {f"{place}/{index}.{number}": body for number, body in enumerate(inner)}
                self._leave(operands)
            elif inner:
                given = dict(zip([*inner[0].constvars, *inner[0].invars], operands, strict=False))
                results = self._follow(inner[0], f"{place}/{index}.0", given)
                values.update(zip(equation.outvars, results, strict=False))
            else:
                key = (equation.primitive, str(equation.params), *operands)
                if equation.effects or key not in self._computed:  # The compiler does the same work only once.
                    self._computed[key] = self._issue(equation, operands)
                values.update(zip(equation.outvars, self._computed[key], strict=False))
        return [value_of(variable) for variable in jaxpr.outvars]

    def _issue(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        if name == "dma_start":
            self.work.waiting += self._fitted.copy_start_cycles
            return []
        arrays = [variable for variable in (*equation.invars, *equation.outvars) if not is_reference(variable)]
        if not any(_shape(variable) for variable in arrays):
            self.work.scalar += 1
            return [_Value(()) for _ in equation.outvars]
        if name in _FREE:
            self._finish_transpose(operands[0])
            source = replace(operands[0], is_transposed=False)
            return [replace(source, extent=_shape(result), bits=_bits(result)) for result in equation.outvars]
        if name in ("get", "masked_load"):
            return [_in_memory(equation.outvars[0])]
        if name in ("swap", "masked_swap", "addupdate"):
            return self._store(equation, operands)
        if name == "matmul_acc_lhs":  # The kernel drives a matrix unit itself.
            (rows, side), dtype = _shape(equation.invars[0]), equation.invars[0].aval.dtype  # type: ignore[attr-defined]
            self.work += Product(1, rows, side, side, (dtype, dtype)).work(self._chip)
        if not equation.outvars:
            return []

        stage = max((operand.stage for operand in operands), default=0)
        ready = max((operand.ready for operand in operands), default=0)
        rule = self._rule_for(name)
        result = rule(equation, operands)
        result = replace(result, stage=stage + result.stage, ready=ready + result.ready)
        if not result.is_in_memory:
            for operand in operands:
                self._use(operand, result.stage if name == "dot_general" else stage)
        self.latency = max(self.latency, result.ready)
        if len(equation.outvars) == 1:
            return [result]
        return [replace(result, extent=_shape(variable)) for variable in equation.outvars]

    def _rule_for(self, name: str) -> Callable[[JaxprEqn, list[_Value]], _Value]:
        """Each adds the operation's work, and returns its result with the stages and the latency that it adds."""
        if name.startswith("reduce_") or name in ("argmax", "argmin"):
            return self._reduce
        rules = {
            "dot_general": self._dot,
            "iota": self._iota,
            "transpose": self._transpose,
            **dict.fromkeys(("broadcast_in_dim", "broadcast_to"), self._broadcast),
            **dict.fromkeys(("reshape", "squeeze"), self._reshape),
            **dict.fromkeys(("slice", "split", "concatenate", "pad", "tile", "stack", "unstack"), self._rearrange),
            **dict.fromkeys(("roll", "gather"), self._shuffle),
        }
        return rules.get(name, self._elementwise)

    def _use(self, value: _Value, stage: int) -> None:
        """What outlasts its stage and does not fit in the registers passes through VMEM."""
        self._finish_transpose(value)
        if not value.extent or (value, stage) in self._filled:
            return
        self._filled.add((value, stage))
        if value.is_in_memory:
            self.work.loads += value.registers()
        elif stage > value.stage and value.registers() > _REGISTER_FILE // 2:
            self.work.fills += value.registers()
            self.work.spills += 0 if value in self._spilled else value.registers()
            self._spilled.add(value)

    def _finish_transpose(self, value: _Value) -> None:
        if value.is_transposed and value not in self._transposed:
            self._transposed.add(value)
            *leading, rows, columns = value.extent
            self.work.cross_lane += max(value.registers(), registers((*leading, columns, rows), value.bits))

    def _leave(self, values: Sequence[_Value]) -> None:
        """For values that other code takes over."""
        for value in set(values) - self._spilled:
            self._finish_transpose(value)
            if not value.is_in_memory and value.registers() > _REGISTER_FILE // 2:
                self.work.spills += value.registers()
                self._spilled.add(value)

    def _store(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        # A masked store has its indices before its value.
        tree = equation.params.get("args_tree")
        place = tree.unflatten(range(len(operands)))[2] if tree else 1
        variable, value = equation.invars[place], operands[place]
        count = registers(_shape(variable), _bits(variable))
        self._use(value, value.stage)
        self._to_rows(value)
        self.work.stores += count
        if equation.primitive.name == "addupdate":
            self.work += Work(loads=count, vector=count)
        return [_in_memory(result) for result in equation.outvars]

    def _to_rows(self, value: _Value) -> _Value:
        """A column becomes the last axis again only by passing across the lanes."""
        if value.is_column:
            self.work.cross_lane += value.registers(32)
        return replace(value, is_column=False)

    def _elementwise(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        shape, bits = _shape(equation.outvars[0]), _bits(equation.outvars[0])
        arrays = [operand for operand in operands if len(operand.extent) == len(shape)]
        varying = [operand for operand in arrays if math.prod(operand.extent) > 1]
        is_column = bool(varying) and all(operand.is_column for operand in varying)
        if not is_column:
            arrays = [self._to_rows(operand) for operand in arrays]
        extent = tuple(map(max, zip(*(operand.extent for operand in arrays), strict=True))) if arrays else shape
        result = _Value(extent, bits, is_column, fills_lanes=all(operand.fills_lanes for operand in varying))
        for operand in arrays if extent and extent[-1] > 1 and not is_column else ():
            self._spread(operand)
        self.work += arithmetic.elementwise(equation, result.registers(32), self._chip)
        if not self._chip.units.computes_in_bfloat16 and equation.primitive.name != "convert_element_type":
            self.work.vector += result.registers() if bits < 32 else 0  # Packing the result again.
        return result

    def _spread(self, value: _Value) -> None:
        """Repeat a single column across the lanes."""
        if value.extent and value.extent[-1] == 1 < math.prod(value.extent) and not value.fills_lanes:
            self.work.cross_lane += value.registers(32)

    def _iota(self, equation: JaxprEqn, _: list[_Value]) -> _Value:
        shape, axis = _shape(equation.outvars[0]), equation.params["dimension"]
        result = _Value(tuple(size if at == axis else 1 for at, size in enumerate(shape)), fills_lanes=True)
        self.work.vector += result.registers()
        return result

    def _broadcast(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        shape, source = _shape(equation.outvars[0]), operands[0]
        axes = equation.params.get("broadcast_dimensions", range(len(shape) - len(source.extent), len(shape)))
        sizes = dict(zip(axes, source.extent, strict=True))
        result = _Value(tuple(sizes.get(axis, 1) for axis in range(len(shape))), source.bits)
        keeps_last_axis = len(shape) - 1 in sizes
        if keeps_last_axis:
            self._to_rows(source)
        elif not source.is_column and math.prod(source.extent) > 1:  # Its lanes become rows.
            self.work.cross_lane += result.registers(32)
        result = replace(result, fills_lanes=source.fills_lanes or not keeps_last_axis)
        if shape[-1] > 1:
            self._spread(result)
            result = replace(result, fills_lanes=True)
        return result

    def _reshape(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        before, after, source = _shape(equation.invars[0]), _shape(equation.outvars[0]), operands[0]
        result = _Value(after, source.bits)
        if source.is_column and after[-1:] == (1,):
            return replace(result, fills_lanes=source.fills_lanes)
        if before[-1:] == (1,) and after == before[:-1]:
            return replace(result, is_column=True, fills_lanes=source.fills_lanes)
        counts = registers(before, source.bits), result.registers()
        if before[-1:] == after[-1:] and counts[0] == counts[1]:
            return replace(result, is_in_memory=source.is_in_memory)
        if before and after and (before[-1] == after[-1] or before[-1] % LANES == after[-1] % LANES == 0):
            # Whole rows of registers move, which strided loads and stores do.
            self.work += Work(loads=max(counts), stores=max(counts))
        else:
            self.work += Work(cross_lane=max(counts), vector=max(counts))
        return result

    def _transpose(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        order, source = list(equation.params["permutation"]), operands[0]
        result = _Value(tuple(source.extent[axis] for axis in order), source.bits)
        count = max(source.registers(), result.registers())
        if order[-2:] == sorted(order)[:-3:-1] and len(order) > 1:
            return replace(result, is_transposed=True, ready=_CROSS_LANE_LATENCY)
        if order[-1] != len(order) - 1:
            self.work.cross_lane += count
            return replace(result, ready=_CROSS_LANE_LATENCY)
        if order[-2:] != sorted(order)[-2:]:
            self.work += Work(loads=count, stores=count)
        return result

    def _rearrange(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        """Whole registers are only renamed. Parts of them are rotated and merged."""
        name, params = equation.primitive.name, equation.params
        shape = _shape(equation.outvars[0])
        result = _Value(shape, _bits(equation.outvars[0]))
        count = sum(registers(_shape(variable), result.bits) for variable in equation.outvars)
        if name == "slice":
            strides = params["strides"] or [1] * len(shape)
            offsets = [[start, stride - 1] for start, stride in zip(params["start_indices"], strides, strict=True)]
        else:
            pieces = equation.outvars if name in ("split", "unstack") else equation.invars
            whole = _shape(equation.invars[0]) if name in ("split", "unstack") else shape
            alike = [_shape(piece) for piece in pieces if len(_shape(piece)) == len(whole)]
            offsets = [[piece[axis] for piece in alike if piece[axis] != size] for axis, size in enumerate(whole)]
        rows, lanes = ([[0], [0], *offsets])[-2:]
        if any(offset % LANES for offset in lanes):
            self.work += Work(cross_lane=count, vector=count)
        elif any(offset % SUBLANES for offset in rows):
            self.work.vector += 2 * count
        elif name == "slice":
            return replace(result, is_in_memory=operands[0].is_in_memory)
        return result

    def _shuffle(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        result = _Value(_shape(equation.outvars[0]), operands[0].bits)
        count = result.registers()
        if equation.params.get("axis", len(result.extent) - 1) != len(result.extent) - 1:
            self.work.vector += 2 * count
            return result
        self.work += Work(cross_lane=count, vector=count)
        return replace(result, ready=_CROSS_LANE_LATENCY)

    def _reduce(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        shape, axes = _shape(equation.invars[0]), equation.params.get("axes")
        if axes is None:  # `reduce_precision`
            return self._elementwise(equation, operands)
        is_column = operands[0].is_column
        last = len(shape) if is_column else len(shape) - 1
        passes = 3 if equation.primitive.name.startswith("arg") else 1
        result = _Value(_shape(equation.outvars[0]), is_column=is_column or last in axes, stage=1)
        self.work.vector += passes * registers((*shape, 1) if is_column else shape)
        if last - 1 in axes:
            self.work.vector += passes * _SUBLANE_REDUCTION * result.registers()
        if last not in axes:
            return result
        self.work.cross_lane += passes * result.registers()
        return replace(result, fills_lanes=True, ready=_CROSS_LANE_LATENCY)

    def _dot(self, equation: JaxprEqn, operands: list[_Value]) -> _Value:
        (left_axes, right_axes), _ = equation.params["dimension_numbers"]
        left, right = (_shape(variable) for variable in equation.invars)
        product = Product.of_dot(equation)
        self._transposed.add(operands[1])
        transposes_right = (len(right) - 1 in right_axes) != operands[1].is_transposed
        self.work += product.work(self._chip, transposes_right=transposes_right)
        # The left operand passes once for each tile of columns.
        passes = math.ceil(product.columns / self._chip.units.matrix_side)
        self.work.loads += (passes - 1) * registers(left, operands[0].bits)
        latency = _MATRIX_LATENCY
        if left_axes and len(left) - 1 not in left_axes:
            self.work.cross_lane += registers(left, operands[0].bits)
            latency += _CROSS_LANE_LATENCY
        return _Value(_shape(equation.outvars[0]), _bits(equation.outvars[0]), stage=1, ready=latency)


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def _bits(variable: Any) -> int:
    return 32 if is_reference(variable) or not _shape(variable) else bits_of(variable.aval.dtype)


def _in_memory(variable: Any) -> _Value:
    return _Value(() if is_reference(variable) else _shape(variable), _bits(variable), is_in_memory=True)
