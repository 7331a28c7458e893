"""Telling whether some code computes what a kernel was checked against, by its trace."""

import dataclasses
import enum
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_PLACEMENTS = "pvary", "reshard", "sharding_constraint"  # They say where an array lies, and change no value.


class Trace(NamedTuple):
    """What a jaxpr computes, without names, places and all else that differs between two traces of the same code.

    At other sizes the same code usually has the same `structure`, and only its `numbers` change.
    """

    structure: str
    numbers: tuple[float, ...]

    def has_numbers(self, numbers_at: Callable[..., Sequence[float]], sizes: Sequence[int]) -> bool:
        """Only a float that follows a size, such as a mean's factor, may have been rounded."""
        if 0 in sizes:
            return False
        at_other_sizes = numbers_at(*(2 * size for size in sizes))
        for number, expected, elsewhere in zip(self.numbers, numbers_at(*sizes), at_other_sizes, strict=True):
            may_be_rounded = isinstance(number, float) and expected != elsewhere
            if number != expected and not (may_be_rounded and math.isclose(number, expected, rel_tol=1e-6)):
                return False
        return True


def describe(traced: ClosedJaxpr) -> Trace:
    """The outermost constants are the kernel's inputs, so their values do not count. Those of inner functions do."""
    numbers: list[float] = []
    structure = _describe_jaxpr(traced.jaxpr, numbers)
    return Trace(hashlib.sha256(repr(structure).encode()).hexdigest()[:16], tuple(numbers))


def _describe_jaxpr(jaxpr: Jaxpr, numbers: list[float]) -> list[Any]:
    """Its inputs, equations and outputs, with each variable known by its place. Numbers are appended to `numbers`."""
    known: dict[Any, Any] = {}  # Each variable's place, or the literal that it is a copy of.

    def operand(atom: Any) -> Any:
        if source := literal_in(atom):
            return _describe(np.asarray(source.val).item(), numbers), _dtype_of(source)
        return known[atom]

    def literal_in(atom: Any) -> Literal | None:
        source = atom if isinstance(atom, Literal) else known[atom]
        return source if isinstance(source, Literal) else None

    def define(variables: Sequence[Any]) -> list[Any]:
        types: list[Any] = []
        for variable in variables:
            known[variable] = len(parts), len(types)
            types.append((_describe(getattr(variable.aval, "shape", None), numbers), _dtype_of(variable)))
        return types

    parts: list[Any] = []
    parts.append(define([*jaxpr.constvars, *jaxpr.invars]))
    for equation in jaxpr.eqns:
        if equation.primitive.name in _PLACEMENTS:
            for source, copy in zip(equation.invars, equation.outvars, strict=True):
                known[copy] = source if isinstance(source, Literal) else known[source]
            continue
        if equation.primitive.name == "convert_element_type" and (number := literal_in(equation.invars[0])):
            result: Any = equation.outvars[0]  # JAX 0.12 leaves this to run time only inside a `shard_map`.
            known[result] = Literal(np.asarray(number.val).astype(result.aval.dtype), result.aval)
            continue
        parameters = [item for item in sorted(equation.params.items()) if "sharding" not in item[0]]
        operands = list(map(operand, equation.invars))
        parts.append((equation.primitive.name, operands, _describe(parameters, numbers), define(equation.outvars)))
    return [*parts, list(map(operand, jaxpr.outvars))]


def _dtype_of(atom: Any) -> str:
    return str(getattr(atom.aval, "dtype", None))


def _describe(parameter: Any, numbers: list[float]) -> Any:
    """A parameter of an equation. Of an object that may print differently each time, only the type counts."""
    if isinstance(parameter, ClosedJaxpr):
        constants = [hashlib.sha256(_contents(constant)).hexdigest() for constant in parameter.consts]
        return _describe_jaxpr(parameter.jaxpr, numbers), constants
    if isinstance(parameter, Jaxpr):
        return _describe_jaxpr(parameter, numbers)
    if isinstance(parameter, tuple | list):
        return [_describe(item, numbers) for item in parameter]
    if dataclasses.is_dataclass(parameter):  # Such as a grouped product's axes.
        return [_describe(getattr(parameter, field.name), numbers) for field in dataclasses.fields(parameter)]
    if hasattr(parameter, "expand"):  # An operation that JAX holds as an object, such as `searchsorted`.
        return type(parameter).__name__, _describe(sorted(parameter.params.items()), numbers)
    if isinstance(parameter, np.number):
        parameter = parameter.item()
    if type(parameter) in (int, float) and math.isfinite(parameter) and str(parameter) != "-0.0":
        numbers.append(parameter)
        return "number"
    is_from_numpy = type(parameter).__module__.startswith("numpy") or isinstance(parameter, np.dtype)
    if is_from_numpy or isinstance(parameter, int | float | complex | str | enum.Enum | None):
        return str(parameter)
    return type(parameter).__name__


def _contents(array: Any) -> bytes:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
