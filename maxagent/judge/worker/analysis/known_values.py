"""Constant propagation: computing the small integer arrays that reach a kernel, such as the offsets of groups.

They decide which branches, loops and blocks the kernel takes. They are computed only as far as they follow cheaply
from the inputs that are known.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.jaxpr import jaxprs, slices

# The limits on one array and on one operation, since they are computed on this CPU.
MAX_KNOWN_BYTES = 2**24
_MAX_FLOPS = 1e10

KnownArray = np.ndarray | None  # None stands for an array whose value is not known.
KnownValues = dict[Any, np.ndarray]  # By the variable of the jaxpr.


def values_in(body: Any, arguments: Sequence[KnownArray]) -> KnownValues:
    """Return the known values in an open or closed jaxpr, given its leading arguments."""
    jaxpr = jaxprs.opened(body)
    if not jaxprs.has_kernel(jaxpr):
        return {}
    known = _small_values(jaxprs.bound_constants(body).items())
    known |= _small_values(zip(jaxpr.invars, arguments, strict=False))
    wanted = [variable for variable in _computable_kernel_inputs(jaxpr, known) if variable not in known]
    if wanted:
        with contextlib.suppress(Exception):  # The values then stay unknown, and the estimate says so.
            parameters = [*jaxpr.constvars, *jaxpr.invars]
            compute = _with_zeros_for_unknowns(_function_for(jaxpr, wanted), parameters)
            given = [known.get(parameter) for parameter in parameters]
            results = jax.jit(compute, compiler_options=QUICK_COMPILE)(given)
            known.update(zip(wanted, results, strict=True))
    return {variable: np.asarray(value) for variable, value in known.items()}


def values_per_device(shard_map: JaxprEqn, operands: Sequence[KnownArray]) -> list[KnownValues]:
    """Return each device's known values inside a `shard_map`, where they may depend on what other devices send.

    If nothing is known, one empty entry stands for all devices.
    """
    jaxpr = jaxprs.inner_jaxprs(shard_map)[0]
    known = _small_values(zip(jaxpr.invars, operands, strict=True))
    wanted = _computable_kernel_inputs(jaxpr, known)
    if wanted:
        with contextlib.suppress(Exception):  # The values then stay unknown, and the estimate says so.
            on_one_device = _function_for(jaxpr, wanted)
            on_all_devices = slices.per_device(
                shard_map, lambda *shards: [result[None] for result in on_one_device(*shards)], stacks=True
            )
            compute = _with_zeros_for_unknowns(on_all_devices, shard_map.invars)
            given = [known.get(parameter) for parameter in jaxpr.invars]
            devices = jax.devices("cpu")[: shard_map.params["mesh"].size]
            stacked = slices.jit_on_devices(lambda: compute(given), (), None, devices)()
            by_device = zip(*map(np.asarray, stacked), strict=True)
            return [dict(zip(wanted, values, strict=True)) for values in by_device]
    return [{}]


def _small_values(pairs: Iterable[tuple[Any, Any]]) -> KnownValues:
    return {variable: value for variable, value in pairs if value is not None and _is_small_array(variable)}


def _is_small_array(variable: Any) -> bool:
    has_numpy_dtype = isinstance(getattr(variable.aval, "dtype", None), np.dtype)
    return has_numpy_dtype and not jaxprs.is_reference(variable) and jaxprs.byte_count(variable) <= MAX_KNOWN_BYTES


def _computable_kernel_inputs(jaxpr: Jaxpr, known: KnownValues) -> list[Any]:
    """Return the integer variables that reach a kernel, and that follow cheaply from the known ones."""
    computable = set(known)
    kernel_inputs = []
    for equation in jaxpr.eqns:
        operands = [operand for operand in equation.invars if not isinstance(operand, Literal)]
        runs_kernel = jaxprs.is_kernel(equation) or any(map(jaxprs.has_kernel, jaxprs.inner_jaxprs(equation)))
        if runs_kernel:
            kernel_inputs += [operand for operand in operands if operand in computable and jaxprs.is_integral(operand)]
        elif computable.issuperset(operands) and _is_pure(equation) and _is_cheap(equation):
            computable.update(equation.outvars)
    return kernel_inputs


def _is_pure(equation: JaxprEqn) -> bool:
    """Whether the equation has no effect, apart from the use of a mesh axis, which JAX counts as one."""
    return all(type(effect).__name__ == "NamedAxisEffect" for effect in equation.effects)


def _is_cheap(equation: JaxprEqn) -> bool:
    return all(map(_is_small_array, equation.outvars)) and work.flops(equation) < _MAX_FLOPS


def _function_for(jaxpr: Jaxpr, wanted: list[Any]) -> Callable[..., Any]:
    """Return a function from the jaxpr's constants and arguments to its `wanted` variables, which computes no more."""
    pruned = jaxpr.replace(eqns=jaxprs.live_equations(jaxpr, wanted), outvars=wanted, effects=frozenset())
    const_count = len(jaxpr.constvars)
    return lambda *values: jaxpr_as_fun(ClosedJaxpr(pruned, values[:const_count]))(*values[const_count:])


def _with_zeros_for_unknowns(
    function: Callable[..., Any], parameters: Sequence[Any]
) -> Callable[[list[KnownArray]], Any]:
    """Let a function take a list with None for its unknown arguments, on which no result depends."""

    def call(values: list[KnownArray]) -> Any:
        arguments = [
            jnp.zeros(parameter.aval.shape, parameter.aval.dtype) if value is None else value
            for parameter, value in zip(parameters, values, strict=True)
        ]
        return function(*arguments)

    return call
