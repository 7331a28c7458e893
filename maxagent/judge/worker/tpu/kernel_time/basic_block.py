"""The work of the part of a kernel's jaxpr that lies outside its branches and loops, as Mosaic would issue it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from maxagent.judge.cost_model.tpu import tiling
from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.matmul import Matmul
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.worker.jaxpr.jaxprs import inner_jaxprs, is_reference
from maxagent.judge.worker.tpu.arrays import dtype_of, shape_of
from maxagent.judge.worker.tpu.inlining import Inliner, Site
from maxagent.judge.worker.tpu.kernel_time import operations
from maxagent.judge.worker.tpu.kernel_time.registers import RegisterFile, VectorValue, element_bits
from maxagent.kernels.hardware import TpuChip

_CONTROL_FLOW = frozenset({"cond", "scan", "while"})
_FREE = frozenset("multiple_of stop_gradient copy bitcast bitcast_convert_type debug_print debug_callback".split())
_LOADS = frozenset({"get", "masked_load"})
_STORES = frozenset({"swap", "masked_swap", "addupdate"})


@dataclass(frozen=True)
class BasicBlock:
    """The cost of one run of a jaxpr with its calls, but without its branches and loops."""

    work: Work
    latency: int  # The cycles of waiting on its longest chain of operations.
    bodies: dict[str, Jaxpr]  # The branches and loop bodies that it leads to, by their places in the grid walk.


def read_basic_block(jaxpr: Jaxpr, place: str, chip: TpuChip, fitted: FittedConstants) -> BasicBlock:
    """Price the jaxpr that is at `place` in its kernel."""
    return _Reader(place, chip, fitted).read(jaxpr)


class _Reader(Inliner[VectorValue]):
    """Adds up the work of one basic block, an equation at a time."""

    def __init__(self, place: str, chip: TpuChip, fitted: FittedConstants) -> None:
        self._place, self._chip, self._fitted = place, chip, fitted
        self._work, self._latency = Work(), 0
        self._bodies: dict[str, Jaxpr] = {}
        self._registers = RegisterFile()
        self._literals: dict[str, VectorValue] = {}
        self._computed: dict[tuple[Any, ...], list[VectorValue]] = {}

    def read(self, jaxpr: Jaxpr) -> BasicBlock:
        results = self.inline(jaxpr, {})
        return BasicBlock(self._work + self._registers.hand_over(results), self._latency, self._bodies)

    def equations_in(self, jaxpr: Jaxpr) -> Sequence[JaxprEqn]:
        return jaxpr.eqns  # Places count every equation.

    def is_inlined(self, equation: JaxprEqn) -> bool:
        return equation.primitive.name not in _CONTROL_FLOW and bool(inner_jaxprs(equation))

    def literal(self, literal: Literal) -> VectorValue:
        return self._literals.setdefault(repr(literal.val), VectorValue.in_memory(literal))

    def free_variable(self, variable: Var) -> VectorValue:
        return VectorValue.in_memory(variable)

    def apply(self, equation: JaxprEqn, operands: list[VectorValue], path: tuple[Site, ...]) -> list[VectorValue]:
        if equation.primitive.name in _CONTROL_FLOW:
            return self._branch_or_loop(equation, operands, path)
        # The compiler does the same work only once.
        key = (equation.primitive, str(equation.params), *operands)
        if equation.effects or key not in self._computed:
            self._computed[key] = self._issue(equation, operands)
        return self._computed[key]

    def _branch_or_loop(
        self, equation: JaxprEqn, operands: list[VectorValue], path: tuple[Site, ...]
    ) -> list[VectorValue]:
        """Note its bodies, which are basic blocks of their own."""
        *calls, site = path
        holder = self._place + "".join(f"/{call.index}.0" for call in calls)
        for number, body in enumerate(inner_jaxprs(equation)):
            self._bodies[f"{holder}/{site.index}.{number}"] = body
        self._work += self._registers.hand_over(operands)
        return [VectorValue.in_memory(result) for result in equation.outvars]

    def _issue(self, equation: JaxprEqn, operands: list[VectorValue]) -> list[VectorValue]:
        """Add an operation's work, and return its results."""
        name = equation.primitive.name
        if name == "dma_start":
            self._work.waiting += self._fitted.copy_start_cycles
            return []
        if _is_scalar_operation(equation):
            self._work.scalar += 1
            return [VectorValue(()) for _ in equation.outvars]
        if name in _FREE:
            return self._reinterpret(equation, operands[0])
        if name in _LOADS:
            return [VectorValue.in_memory(equation.outvars[0])]  # It is charged when it is used.
        if name in _STORES:
            return self._store(equation, operands)
        if name == "matmul_acc_lhs":  # The kernel drives a matrix unit itself.
            (rows, side), dtype = shape_of(equation.invars[0]), str(dtype_of(equation.invars[0]))
            self._work += Matmul(1, rows, side, side, (dtype, dtype)).work(self._chip)
        return self._compute(equation, operands) if equation.outvars else []

    def _reinterpret(self, equation: JaxprEqn, source: VectorValue) -> list[VectorValue]:
        """The results are the source's own registers."""
        self._work += self._registers.finish_transpose(source)
        return [
            replace(source, extent=shape_of(result), bits=element_bits(result), is_transposed=False)
            for result in equation.outvars
        ]

    def _store(self, equation: JaxprEqn, operands: list[VectorValue]) -> list[VectorValue]:
        # A masked store has its indices before its value.
        tree = equation.params.get("args_tree")
        position = tree.unflatten(range(len(operands)))[2] if tree else 1
        variable, value = equation.invars[position], operands[position]
        registers = tiling.registers(shape_of(variable), element_bits(variable))
        self._work += self._registers.use(value, value.stage)
        self._work += operations.column_to_lanes(value)
        self._work.stores += registers
        if equation.primitive.name == "addupdate":
            self._work += Work(loads=registers, vector=registers)
        return [VectorValue.in_memory(result) for result in equation.outvars]

    def _compute(self, equation: JaxprEqn, operands: list[VectorValue]) -> list[VectorValue]:
        """Add the work of an operation on arrays, and that of bringing its operands into registers."""
        result, work = operations.price(equation, operands, self._chip)
        self._work += work
        operand_stage = max((operand.stage for operand in operands), default=0)
        operand_latency = max((operand.latency for operand in operands), default=0)
        result = replace(result, stage=operand_stage + result.stage, latency=operand_latency + result.latency)
        self._latency = max(self._latency, result.latency)

        is_product = equation.primitive.name == "dot_general"
        if is_product:
            self._registers.waive_transpose(operands[1])
        if not result.is_in_memory:
            # A product needs all of its operands to be finished, so it reads them in its own, later stage.
            reading_stage = result.stage if is_product else operand_stage
            for operand in operands:
                self._work += self._registers.use(operand, reading_stage)

        if len(equation.outvars) == 1:
            return [result]
        return [replace(result, extent=shape_of(variable)) for variable in equation.outvars]


def _is_scalar_operation(equation: JaxprEqn) -> bool:
    values = [variable for variable in (*equation.invars, *equation.outvars) if not is_reference(variable)]
    return not any(shape_of(variable) for variable in values)
