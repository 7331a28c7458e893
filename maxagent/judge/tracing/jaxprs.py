"""Tracing a workload function, and walking and editing the result."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from maxagent.judge.arrays import ArraySpec


def abstract(specs: Sequence[ArraySpec], sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(spec.shape, spec.numpy_dtype, sharding=sharding) for spec in specs]


def over_arrays(function: Callable[..., Any], static_inputs: Mapping[int, Any]) -> Callable[..., list[Any]]:
    """`function` with its Python scalars bound and its outputs flattened."""

    def bound(*arrays: Any) -> list[Any]:
        arguments = list(arrays)
        for position, value in sorted(static_inputs.items()):
            arguments.insert(position, value)
        return jax.tree.leaves(function(*arguments))

    return bound


def trace(function: Callable[..., Any], specs: Sequence[ArraySpec]) -> ClosedJaxpr:
    return jax.make_jaxpr(function)(*abstract(specs))


def output_specs(traced: ClosedJaxpr) -> list[ArraySpec]:
    return [ArraySpec.of(aval) for aval in traced.out_avals]


def is_kernel(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "pallas_call"


def opened(jaxpr: Any) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    values = [item for value in equation.params.values() for item in (value if type(value) is tuple else [value])]
    return [opened(value) for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Those whose results reach the output."""
    needed = {variable for variable in jaxpr.outvars if not isinstance(variable, Literal)}
    live = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(variable for variable in equation.invars if not isinstance(variable, Literal))
            live.append(equation)
    return live[::-1]


def element_count(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def byte_count(variable: Any) -> int:
    return element_count(variable) * getattr(getattr(variable.aval, "dtype", None), "itemsize", 0)


def with_kernel_params(traced: ClosedJaxpr, params_for: Callable[[JaxprEqn], dict[str, Any]]) -> Callable[..., Any]:
    """The traced program as a function, with parameters of each `pallas_call` replaced.

    This is how one trace serves both the compiler and the interpreter.
    """

    def edit(equation: JaxprEqn) -> JaxprEqn:
        if is_kernel(equation):
            changes, origin = params_for(equation), equation.source_info
            if "name" in changes:  # The compiler names a kernel after its innermost scope.
                origin = origin.replace(name_stack=origin.name_stack.extend(changes["name"]))
            return equation.replace(params={**equation.params, **changes}, source_info=origin)
        return equation.replace(params={name: retrace(value) for name, value in equation.params.items()})

    def retrace(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(retrace, value))
        if not isinstance(value, Jaxpr | ClosedJaxpr) or not any(map(is_kernel, all_equations(opened(value)))):
            return value
        # Traced again because the interpreter has effects, which every enclosing jaxpr must declare.
        closed = value if isinstance(value, ClosedJaxpr) else ClosedJaxpr(value, ())
        edited = jax.make_jaxpr(with_kernel_params(closed, params_for))(*closed.in_avals)
        return edited if isinstance(value, ClosedJaxpr) else edited.jaxpr

    equations = [edit(equation) for equation in traced.jaxpr.eqns]
    return jaxpr_as_fun(traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations)))
