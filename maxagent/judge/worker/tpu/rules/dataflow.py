"""A kernel's body as Mosaic sees it: calls are inlined, and each value knows the operation that made it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.blocks import memory_space
from maxagent.judge.worker.analysis.grid_walk import Grid
from maxagent.judge.worker.analysis.summary import KernelCall
from maxagent.judge.worker.jaxpr import jaxprs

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
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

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
        """Of a reference: `vmem`, `smem`, `hbm`, `any` and so on."""
        space = memory_space(self.aval)
        return "vmem" if space in ("none", "default") else space


@dataclass(eq=False)
class Operation:
    """`callers` are the equations that enclose it, innermost first."""

    equation: JaxprEqn
    callers: tuple[JaxprEqn, ...]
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
        """An equation inside one of JAX's own functions has no line in the kernel file, but its caller has."""
        return next(filter(None, map(admission.line_of, (self.equation, *self.callers))), 0)


@dataclass(eq=False)
class Body:
    """Of a kernel, a branch, a loop or a scope. `arguments` are its own: buffers, or what a loop carries."""

    closed_over: Sequence[Value]
    arguments: list[Value]
    operations: list[Operation] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def all_operations(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for body in operation.bodies:
                yield from body.all_operations()


def bodies_of(call: KernelCall) -> list[Body]:
    """Those that run on a tensor core. The sparse cores have other memories and other rules."""
    params, inner = call.equation.params, jaxprs.inner_jaxprs(call.equation)
    meshes = params.get("meshes") or [params.get("mesh")] * len(inner)
    builder = _Builder(call.walk.grid)
    return [
        builder.body(jaxpr, [], (call.equation,))
        for jaxpr, mesh in zip(inner, meshes, strict=True)
        if "Subcore" not in type(mesh).__name__
    ]


@dataclass(frozen=True)
class _Builder:
    grid: Grid

    def body(
        self, jaxpr: Jaxpr, closed_over: Sequence[Value], callers: tuple[JaxprEqn, ...], static: Sequence[bool] = ()
    ) -> Body:
        """`static` says which of the body's own arguments are constants."""
        own = [*jaxpr.constvars, *jaxpr.invars][len(closed_over) :]
        body = Body(closed_over, [Value(variable.aval) for variable in own])
        for argument, is_static in zip(body.arguments, static, strict=False):
            argument.is_static = is_static
        body.results = self._inline(jaxpr, [*closed_over, *body.arguments], callers, body)
        return body

    def _inline(self, jaxpr: Jaxpr, inputs: list[Value], callers: tuple[JaxprEqn, ...], body: Body) -> list[Value]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values: dict[Any, Value] = dict(zip(reversed(variables), reversed(inputs), strict=False))

        def value_of(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return Value(atom.aval, literal=atom.val, is_static=True)
            return values.get(atom) or Value(atom.aval, is_static=True)  # Otherwise it is a closed jaxpr's constant.

        for equation in _not_eliminated(jaxpr):
            operands = [value_of(atom) for atom in equation.invars]
            if equation.primitive.name in jaxprs.CALLS:
                results = self._inline(jaxprs.inner_jaxprs(equation)[0], operands, (equation, *callers), body)
            else:
                body.operations.append(self._operation(equation, operands, callers))
                results = body.operations[-1].results
            values.update(zip(equation.outvars, results, strict=True))
        return [value_of(atom) for atom in jaxpr.outvars]

    def _operation(self, equation: JaxprEqn, operands: list[Value], callers: tuple[JaxprEqn, ...]) -> Operation:
        operation = Operation(equation, callers, operands)
        is_static = self._is_static(operation)
        operation.results = [Value(variable.aval, operation, is_static=is_static) for variable in equation.outvars]
        operation.bodies = self._inner_bodies(operation, (equation, *callers))
        for argument in (argument for inner in operation.bodies for argument in inner.arguments):
            argument.producer = operation
        return operation

    def _is_static(self, operation: Operation) -> bool:
        if operation.name in ("program_id", "axis_index"):
            coordinates = self.grid.answer(operation.equation)
            return coordinates is not None and not coordinates.any()
        return all(operand.is_static for operand in operation.operands) and not operation.equation.effects

    def _inner_bodies(self, operation: Operation, callers: tuple[JaxprEqn, ...]) -> list[Body]:
        params, operands = operation.params, operation.operands
        inner = jaxprs.inner_jaxprs(operation.equation)
        match operation.name:
            case "cond":
                return [self.body(branch, operands[1:], callers) for branch in inner]
            case "run_scoped":
                return [self.body(inner[0], operands, callers)]
            case "scan":
                constants, _ = jaxprs.scan_arity(operation.equation)
                # A loop that is unrolled whole has a constant for its counter on each turn.
                is_unrolled = params["unroll"] == 0 or params["unroll"] >= params["length"]
                static = [is_unrolled and carried.is_static for carried in operands[constants:]]
                return [self.body(inner[0], operands[:constants], callers, static)]
            case "while":
                first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                return [
                    self.body(params["cond_jaxpr"].jaxpr, operands[:first], callers),
                    self.body(params["body_jaxpr"].jaxpr, operands[first:last], callers),
                ]
        return []


def _not_eliminated(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The compiler drops dead code before it lays anything out, and that includes loads whose values go unused."""
    needed = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars) or _has_side_effect(equation):
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            kept.append(equation)
    return kept[::-1]


def _has_side_effect(equation: JaxprEqn) -> bool:
    if equation.primitive.name in LOADS:
        return False
    # What a scope does to its own buffers is not among its effects.
    return bool(equation.effects) or equation.primitive.name == "run_scoped"
