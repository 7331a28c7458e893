"""The small arrays that steer a kernel, such as group offsets, as far as they follow cheaply from known inputs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.jaxpr import jaxprs, slices

# Limits on working them out on this CPU.
MAX_KNOWN_BYTES, _MOST_STEERING_FLOPS = 2**24, 1e10

KnownArray = np.ndarray | None
KnownValues = dict[Any, np.ndarray]


def values_in(body: Any, arguments: Sequence[KnownArray]) -> KnownValues:
    jaxpr = jaxprs.opened(body)
    if not jaxprs.has_kernel(jaxpr):
        return {}
    variables = [*jaxpr.constvars, *jaxpr.invars]
    known = _small([*zip(jaxpr.constvars, getattr(body, "consts", ()), strict=False)])
    known |= _small([*zip(jaxpr.invars, arguments, strict=False)])
    if wanted := [one for one in _wanted(jaxpr, known) if one not in known]:
        with contextlib.suppress(Exception):  # The scalars then stay unknown, and the estimate says so.
            compute = _on_known(_only(jaxpr, wanted), variables)
            known.update(
                zip(
                    wanted,
                    jax.jit(compute, compiler_options=slices.QUICK_COMPILE)([known.get(one) for one in variables]),
                    strict=True,
                )
            )
    return {variable: np.asarray(value) for variable, value in known.items()}


def values_per_device(equation: JaxprEqn, operands: Sequence[KnownArray]) -> list[KnownValues]:
    """Inside a `shard_map`, where they may depend on what other devices send."""
    jaxpr, count = jaxprs.inner_jaxprs(equation)[0], equation.params["mesh"].size
    known = _small([*zip(jaxpr.invars, operands, strict=True)])
    if wanted := _wanted(jaxpr, known):
        with contextlib.suppress(Exception):
            on_one = _only(jaxpr, wanted)
            stacked = slices.per_device(equation, lambda *shards: [one[None] for one in on_one(*shards)], stacks=True)
            compute, given = _on_known(stacked, equation.invars), [known.get(one) for one in jaxpr.invars]
            results = slices.jit_on_devices(lambda: compute(given), (), None, jax.devices("cpu")[:count])()
            return [dict(zip(wanted, row, strict=True)) for row in zip(*map(np.asarray, results), strict=True)]
    return [{}]


def _small(pairs: list[tuple[Any, Any]]) -> KnownValues:
    return {variable: value for variable, value in pairs if value is not None and _is_small(variable)}


def _is_small(variable: Any) -> bool:
    return isinstance(getattr(variable.aval, "dtype", None), np.dtype) and (
        jaxprs.byte_count(variable) <= MAX_KNOWN_BYTES and not jaxprs.is_reference(variable)
    )


def _wanted(jaxpr: Jaxpr, known: KnownValues) -> list[Any]:
    """The integers that reach a kernel, and can be computed."""
    computable, wanted = set(known), []
    for equation in jaxpr.eqns:
        operands = [one for one in equation.invars if not isinstance(one, Literal)]
        if jaxprs.is_kernel(equation) or any(map(jaxprs.has_kernel, jaxprs.inner_jaxprs(equation))):
            wanted += [one for one in operands if one in computable and jaxprs.is_integral(one)]
        elif computable.issuperset(operands) and _is_pure(equation) and all(map(_is_small, equation.outvars)):
            computable.update(equation.outvars if work.flops(equation) < _MOST_STEERING_FLOPS else ())
    return wanted


def _is_pure(equation: JaxprEqn) -> bool:
    """JAX counts the use of a mesh axis as an effect."""
    return all(type(effect).__name__ == "NamedAxisEffect" for effect in equation.effects)


def _only(jaxpr: Jaxpr, wanted: list[Any]) -> Callable[..., Any]:
    """A function from the constants and arguments to `wanted`."""
    sliced = jaxpr.replace(eqns=jaxprs.live_equations(jaxpr, wanted), outvars=wanted, effects=frozenset())
    count = len(jaxpr.constvars)
    return lambda *values: jaxpr_as_fun(ClosedJaxpr(sliced, values[:count]))(*values[count:])


def _on_known(function: Callable[..., Any], variables: Sequence[Any]) -> Callable[[list[KnownArray]], Any]:
    """Zeros stand in for the unknown arguments, on which no result depends."""

    def filled(values: list[KnownArray]) -> Any:
        pairs = zip(variables, values, strict=True)
        return function(
            *(jnp.zeros(one.aval.shape, one.aval.dtype) if value is None else value for one, value in pairs)
        )

    return filled
