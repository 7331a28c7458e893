"""Finding running sums in a 16-bit type. They go wrong only when they are long, so a small shape would hide them."""

from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from maxagent.judge.worker.jaxpr import jaxprs


def has_narrow_accumulator(jaxpr: Jaxpr) -> bool:
    """Whether a program keeps a running sum in under 32 bits, in a reference or in the carry of a loop."""
    if _sums_into_narrow_reference(jaxpr):
        return True
    for equation in jaxpr.eqns:
        if any(map(_is_narrow, _carried_results(equation))):
            return True
        if any(map(has_narrow_accumulator, jaxprs.inner_jaxprs(equation))):
            return True
    return False


def _sums_into_narrow_reference(jaxpr: Jaxpr) -> bool:
    """Whether a narrow reference is added to, or is overwritten with a sum that includes its own contents."""
    read_from: dict[Any, set[Any]] = {}  # For each value, the narrow references that it comes from.
    added_to: dict[Any, set[Any]] = {}  # Those of them to whose contents something was added on the way.
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = [operand for operand in equation.invars if isinstance(operand, Var)]
        sources = {reference for operand in operands for reference in read_from.get(operand, ())}
        summed = {reference for operand in operands for reference in added_to.get(operand, ())}
        if name in ("get", "swap", "addupdate") and _is_narrow(reference := equation.invars[0]):
            if name == "addupdate" or (name == "swap" and reference in summed):
                return True
            sources.add(reference)
        for result in equation.outvars:
            read_from[result] = sources
            added_to[result] = sources if name == "add" else summed
    return False


def _carried_results(equation: JaxprEqn) -> list[Any]:
    if equation.primitive.name == "scan":
        _, carry_count = jaxprs.scan_arity(equation)
        return equation.outvars[:carry_count]
    return equation.outvars if equation.primitive.name == "while" else []


def _is_narrow(variable: Any) -> bool:
    return str(getattr(variable.aval, "dtype", "")) in ("bfloat16", "float16")
