"""A program's structure apart from its sizes. Unlike `jaxprs.all_equations`, all here looks into index maps too."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs

# The parameters that say what an operation does, and not how large it is.
_SEMANTIC_PARAMETERS = (
    *("axes", "axis", "dimension", "dimensions", "dimension_numbers", "permutation"),
    *("reverse", "precision", "approx", "y", "input_output_aliases"),
)


@dataclass(frozen=True)
class EquationOutline:
    """An equation without its sizes and constants. Variables are numbered, and a literal is None."""

    primitive: str
    operands: list[int | None]
    result_dtypes: list[str]
    parameters: list[str]
    bodies: list["Outline"]


@dataclass(frozen=True)
class Outline:
    """A jaxpr without its sizes and constants. A kernel that does the same at two shapes has equal outlines."""

    equations: list[EquationOutline]
    outputs: list[int | None]


def outline(jaxpr: Jaxpr) -> Outline:
    results = [result for equation in jaxpr.eqns for result in equation.outvars]
    numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars, *results])}

    def numbered(variables: list[Any]) -> list[int | None]:
        return [None if isinstance(variable, Literal) else numbers.get(variable) for variable in variables]

    def outline_equation(equation: JaxprEqn) -> EquationOutline:
        return EquationOutline(
            primitive=equation.primitive.name,
            operands=numbered(equation.invars),
            result_dtypes=[str(getattr(result.aval, "dtype", "")) for result in equation.outvars],
            parameters=[str(equation.params[name]) for name in _SEMANTIC_PARAMETERS if name in equation.params],
            bodies=[outline(body) for body in _bodies_and_index_maps(equation)],
        )

    return Outline([outline_equation(equation) for equation in jaxpr.eqns], numbered(jaxpr.outvars))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations at every depth, including those of index maps."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _bodies_and_index_maps(equation):
            yield from equations(inner)


def constants(traced: ClosedJaxpr) -> list[np.ndarray]:
    """Return the program's literals and built-in arrays, in an order that is the same at every shape."""
    operands = [operand for equation in equations(traced.jaxpr) for operand in equation.invars]
    values = [*(operand.val for operand in operands if isinstance(operand, Literal)), *jaxprs.constants(traced)]
    return [np.asarray(value) for value in values if not _is_random_key(value)]


def _is_random_key(value: Any) -> bool:
    return hasattr(value, "dtype") and not isinstance(value.dtype, np.dtype)


def _bodies_and_index_maps(equation: JaxprEqn) -> list[Jaxpr]:
    index_maps = [jaxprs.opened(mapping.index_map_jaxpr) for mapping in jaxprs.block_mappings(equation)]
    return jaxprs.inner_jaxprs(equation) + index_maps
