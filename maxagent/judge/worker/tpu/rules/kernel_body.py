"""A kernel's body as Mosaic sees it: calls are inlined, and each value knows the operation that made it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.blocks import memory_space
from maxagent.judge.worker.analysis.grid import Grid
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.arrays import Shape, shape_of
from maxagent.judge.worker.tpu.inlining import Inliner, Site

LOADS = frozenset({"get", "masked_load"})
STORES = frozenset({"swap", "masked_swap", "addupdate"})


@dataclass(eq=False)
class Value:
    """An array, a scalar or a reference. `is_static` says that the compiler can fold it to a constant.

    What a loop carries has the loop for its `producer`. The kernel's arguments and literals have none.
    """

    aval: Any
    producer: "Operation | None" = None
    literal: Any = None
    is_static: bool = False

    @property
    def shape(self) -> Shape:
        return shape_of(self)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def is_reference(self) -> bool:
        return jaxprs.is_reference(self)

    @property
    def is_array(self) -> bool:
        return bool(self.shape) and not self.is_reference

    @property
    def space(self) -> str:
        """The memory that a reference points to: `vmem`, `smem`, `hbm`, `any` and so on."""
        space = memory_space(self.aval)
        return "vmem" if space in ("none", "default") else space


@dataclass(eq=False)
class Operation:
    """An equation that is not a call. `enclosing` are the calls, branches and loops around it, outermost first."""

    equation: JaxprEqn
    enclosing: tuple[JaxprEqn, ...]
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    bodies: list["Body"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def line(self) -> int:
        """Its line in the kernel's file, or 0. One that is inside a function of JAX's gets the line of the call."""
        lines = (admission.line_of(equation) for equation in (self.equation, *reversed(self.enclosing)))
        return next((line for line in lines if line), 0)


@dataclass(eq=False)
class Body:
    """The code of a kernel, a branch, a loop or a scope. Its own `arguments` are buffers, or what a loop carries."""

    closed_over: Sequence[Value]
    arguments: list[Value]
    operations: list[Operation]

    def all_operations(self) -> Iterator[Operation]:
        """Its operations in order, each followed by those of its own bodies."""
        for operation in self.operations:
            yield operation
            for body in operation.bodies:
                yield from body.all_operations()


def bodies_of(call: KernelCall) -> list[Body]:
    """The kernel's bodies that run on a tensor core. The sparse cores have other memories and other rules."""
    params, inner_jaxprs = call.equation.params, jaxprs.inner_jaxprs(call.equation)
    meshes = params.get("meshes") or [params.get("mesh")] * len(inner_jaxprs)
    return [
        _BodyReader(call.walk.grid, (call.equation,)).read(jaxpr, closed_over=[])
        for jaxpr, mesh in zip(inner_jaxprs, meshes, strict=True)
        if "Subcore" not in type(mesh).__name__
    ]


class _BodyReader(Inliner[Value]):
    """Reads one body, which lies inside the `enclosing` equations."""

    def __init__(self, grid: Grid, enclosing: tuple[JaxprEqn, ...]) -> None:
        self._grid, self._enclosing = grid, enclosing
        self._operations: list[Operation] = []

    def read(self, jaxpr: Jaxpr, closed_over: Sequence[Value], are_static: Sequence[bool] = ()) -> Body:
        """`are_static` says which of the body's own arguments are constants."""
        parameters = [*jaxpr.constvars, *jaxpr.invars]
        arguments = [Value(variable.aval) for variable in parameters[len(closed_over) :]]
        for argument, is_static in zip(arguments, are_static, strict=False):
            argument.is_static = is_static
        self.inline(jaxpr, dict(zip(parameters, [*closed_over, *arguments], strict=True)))
        return Body(closed_over, arguments, self._operations)

    def equations_in(self, jaxpr: Jaxpr) -> list[JaxprEqn]:
        """The compiler drops dead code before it lays anything out, and that includes loads whose values go unused."""
        needed = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
        kept = []
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars) or _has_side_effect(equation):
                needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
                kept.append(equation)
        return kept[::-1]

    def literal(self, literal: Literal) -> Value:
        return Value(literal.aval, literal=literal.val, is_static=True)

    def free_variable(self, variable: Var) -> Value:
        return Value(variable.aval, is_static=True)

    def apply(self, equation: JaxprEqn, operands: list[Value], path: tuple[Site, ...]) -> list[Value]:
        calls = [site.equation for site in path[:-1]]
        operation = Operation(equation, (*self._enclosing, *calls), operands)
        is_static = self._is_static(operation)
        operation.results = [Value(variable.aval, operation, is_static=is_static) for variable in equation.outvars]
        operation.bodies = self._bodies_of(operation)
        for body in operation.bodies:
            for argument in body.arguments:
                argument.producer = operation
        self._operations.append(operation)
        return operation.results

    def _is_static(self, operation: Operation) -> bool:
        if operation.name in ("program_id", "axis_index"):  # It is always 0 along an axis of one step.
            coordinates = self._grid.answer(operation.equation)
            return coordinates is not None and not coordinates.any()
        return all(operand.is_static for operand in operation.operands) and not operation.equation.effects

    def _bodies_of(self, operation: Operation) -> list[Body]:
        params, operands = operation.params, operation.operands
        inner_jaxprs = jaxprs.inner_jaxprs(operation.equation)

        def read(jaxpr: Jaxpr, closed_over: list[Value], are_static: Sequence[bool] = ()) -> Body:
            reader = _BodyReader(self._grid, (*operation.enclosing, operation.equation))
            return reader.read(jaxpr, closed_over, are_static)

        match operation.name:
            case "cond":
                return [read(branch, operands[1:]) for branch in inner_jaxprs]
            case "run_scoped":
                return [read(inner_jaxprs[0], operands)]
            case "scan":
                constants, _ = jaxprs.scan_arity(operation.equation)
                # A loop that is unrolled whole has a constant for its counter in each iteration.
                is_unrolled = params["unroll"] == 0 or params["unroll"] >= params["length"]
                are_static = [is_unrolled and carried.is_static for carried in operands[constants:]]
                return [read(inner_jaxprs[0], operands[:constants], are_static)]
            case "while":
                body_start = params["cond_nconsts"]
                carry_start = body_start + params["body_nconsts"]
                return [
                    read(params["cond_jaxpr"].jaxpr, operands[:body_start]),
                    read(params["body_jaxpr"].jaxpr, operands[body_start:carry_start]),
                ]
        return []


def _has_side_effect(equation: JaxprEqn) -> bool:
    if equation.primitive.name in LOADS:
        return False
    # What a scope does to its own buffers is not among its effects.
    return bool(equation.effects) or equation.primitive.name == "run_scoped"
