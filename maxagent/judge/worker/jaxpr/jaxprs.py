"""Tracing a workload function, and walking the result."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.task import Platform, Signature
from maxagent.judge.worker.jaxpr import slices
from maxagent.kernels.hardware import TpuChip

CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"})
_KERNELS = frozenset({"pallas_call", "mpmd_map", "core_map"})


def as_chip(platform: Platform) -> contextlib.AbstractContextManager[Any]:
    """Inside, `pltpu.get_tpu_info()` describes the target, and a slice's devices are the mesh."""
    if not isinstance(platform.chip, TpuChip):
        return contextlib.nullcontext()
    device = jax.sharding.AbstractDevice(platform.chip.device_kind, platform.chip.cores, "tpu")
    sizes, names = ((platform.devices,), (slices.AXIS,)) if platform.devices > 1 else ((), ())
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh(sizes, names, abstract_device=device))


def abstract(specs: Sequence[ArraySpec]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(spec.shape, spec.numpy_dtype) for spec in specs]


def over_arrays(function: Callable[..., Any], static_inputs: Mapping[int, Any]) -> Callable[..., list[Any]]:
    """`function` with its Python scalars bound and its outputs flattened."""

    def bound(*arrays: Any) -> list[Any]:
        arguments = list(arrays)
        for position, value in sorted(static_inputs.items()):
            arguments.insert(position, value)
        return jax.tree.leaves(function(*arguments))

    return bound


def trace(function: Callable[..., Any], signature: Signature) -> ClosedJaxpr:
    return jax.make_jaxpr(over_arrays(function, signature.static_inputs))(*abstract(signature.inputs))


def output_specs(traced: ClosedJaxpr) -> list[ArraySpec]:
    return [ArraySpec.of(aval) for aval in traced.out_avals]


def is_kernel(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _KERNELS


def has_kernel(jaxpr: Jaxpr) -> bool:
    return any(map(is_kernel, all_equations(jaxpr)))


def is_reference(variable: Any) -> bool:
    return hasattr(variable.aval, "inner_aval")


def opened(jaxpr: Any) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def _jaxprs_among(equation: JaxprEqn) -> list[Any]:
    values = [item for value in equation.params.values() for item in (value if isinstance(value, tuple) else [value])]
    return [value for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]


def inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    return [opened(value) for value in _jaxprs_among(equation)]


def with_inner_jaxprs(equation: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """`change` gets each jaxpr among the parameters, open or closed as it is there, in `inner_jaxprs`'s order."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(changed, value))
        return change(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    if not _jaxprs_among(equation):
        return equation
    return equation.replace(params={name: changed(value) for name, value in equation.params.items()})


def with_equations(jaxpr: Any, equations: list[JaxprEqn]) -> Any:
    """Of an open or a closed jaxpr."""
    changed = opened(jaxpr).replace(eqns=equations)
    return changed if opened(jaxpr) is jaxpr else jaxpr.replace(jaxpr=changed)


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def constants(traced: ClosedJaxpr) -> list[Any]:
    """The arrays that are built into the program."""
    inner = (value for equation in all_equations(traced.jaxpr) for value in _jaxprs_among(equation))
    return [array for closed in (traced, *inner) for array in getattr(closed, "consts", ())]


def live_equations(jaxpr: Jaxpr, results: Sequence[Any] | None = None) -> list[JaxprEqn]:
    """Those that `results` depend on: by default the outputs, and whatever is done to a mutable reference."""
    needed = {variable for variable in results or jaxpr.outvars if not isinstance(variable, Literal)}
    live = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars) or (not results and any(map(is_reference, equation.invars))):
            needed.update(variable for variable in equation.invars if not isinstance(variable, Literal))
            live.append(equation)
    return live[::-1]


def scan_arity(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    return equation.params["num_consts"], equation.params["num_carry"]


def element_count(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def byte_count(variable: Any) -> int:
    return element_count(variable) * getattr(getattr(variable.aval, "dtype", None), "itemsize", 0)


def is_integral(variable: Any) -> bool:
    """Whether it holds integers or booleans."""
    return getattr(getattr(variable.aval, "dtype", None), "kind", "f") in "biu"
