"""Tracing a workload function, and small queries about the jaxpr that results."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.sharding import AxisType

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.task import Platform, Signature
from maxagent.judge.worker.jaxpr import slices
from maxagent.kernels.hardware import TpuChip
from maxagent.sandbox.worker import releases

# Primitives that only call the jaxpr inside them, once.
CALLS = frozenset(
    "jit closed_call eval_jaxpr remat2 checkpoint custom_jvp_call custom_vjp_call custom_vmap_call".split()
)
_KERNELS = frozenset({"pallas_call", "mpmd_map", "core_map"})

Operand = TypeVar("Operand")


def as_chip(platform: Platform) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `pltpu.get_tpu_info()` describes the target, and a slice's devices are the mesh."""
    if not isinstance(platform.chip, TpuChip):
        return contextlib.nullcontext()
    device = jax.sharding.AbstractDevice(platform.chip.device_kind, platform.chip.cores, "tpu")
    if platform.devices > 1:
        mesh = jax.sharding.AbstractMesh((platform.devices,), (slices.AXIS,), (AxisType.Auto,), abstract_device=device)
    else:
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def abstract(specs: Sequence[ArraySpec]) -> list[jax.ShapeDtypeStruct]:
    """Convert array specs to the placeholders that JAX traces with."""
    return [jax.ShapeDtypeStruct(spec.shape, spec.numpy_dtype) for spec in specs]


def over_arrays(function: Callable[..., Any], static_inputs: Mapping[int, Any]) -> Callable[..., list[Any]]:
    """Bind a function's Python scalars and flatten its outputs, so that it maps arrays to a list of arrays."""

    def bound(*arrays: Any) -> list[Any]:
        arguments = list(arrays)
        for position, value in sorted(static_inputs.items()):
            arguments.insert(position, value)
        return jax.tree.leaves(function(*arguments))

    return bound


def trace(function: Callable[..., Any], signature: Signature) -> ClosedJaxpr:
    traced = jax.make_jaxpr(over_arrays(function, signature.static_inputs))(*abstract(signature.inputs))
    return releases.in_plain_primitives(traced)


def output_specs(traced: ClosedJaxpr) -> list[ArraySpec]:
    return [ArraySpec.of(aval) for aval in traced.out_avals]


def is_kernel(equation: JaxprEqn) -> bool:
    """Whether the equation calls a Pallas kernel."""
    return equation.primitive.name in _KERNELS


def has_kernel(jaxpr: Jaxpr) -> bool:
    return any(map(is_kernel, all_equations(jaxpr)))


def block_mappings(equation: JaxprEqn) -> Sequence[Any]:
    """Return the block mapping of each operand of a `pallas_call`. Any other equation has none."""
    return getattr(equation.params.get("grid_mapping"), "block_mappings", ())


def opened(jaxpr: Any) -> Jaxpr:
    """Return the `Jaxpr` inside a `ClosedJaxpr`, or a `Jaxpr` as it is."""
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """Return the jaxprs that an equation holds, such as a loop's body or the branches of a `cond`."""
    return [opened(jaxpr) for jaxpr in _jaxpr_parameters(equation)]


def _jaxpr_parameters(equation: JaxprEqn) -> list[Any]:
    found = []
    for parameter in equation.params.values():
        values = parameter if isinstance(parameter, tuple) else [parameter]
        found += [value for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]
    return found


def with_inner_jaxprs(equation: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """Apply `change` to each jaxpr that the equation holds. An equation that holds none is returned as it is.

    `change` gets the jaxprs in the order of `inner_jaxprs`, each open or closed as it is in the equation.
    """

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(changed, value))
        return change(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    if not _jaxpr_parameters(equation):
        return equation
    return equation.replace(params={name: changed(value) for name, value in equation.params.items()})


def with_equations(jaxpr: Any, equations: list[JaxprEqn]) -> Any:
    """Return a copy of an open or a closed jaxpr that has other equations."""
    changed = opened(jaxpr).replace(eqns=equations)
    return jaxpr.replace(jaxpr=changed) if isinstance(jaxpr, ClosedJaxpr) else changed


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations at every depth, each before those that it holds."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def constants(traced: ClosedJaxpr) -> list[Any]:
    """Return the arrays that are built into the program, at any depth."""
    inner = (jaxpr for equation in all_equations(traced.jaxpr) for jaxpr in _jaxpr_parameters(equation))
    return [array for closed in (traced, *inner) for array in bound_constants(closed).values()]


def bound_constants(jaxpr: Any) -> dict[Any, Any]:
    """Return the array of each of a jaxpr's own `constvars` that has one.

    In JAX 0.12, those that a `run_scoped` gets as operands hold spent tracers, which are stored as None.
    """
    pairs = zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False)
    return {variable: array for variable, array in pairs if not isinstance(array, jax.core.Tracer | None)}


def live_equations(jaxpr: Jaxpr, results: Sequence[Any] | None = None) -> list[JaxprEqn]:
    """Return the equations that `results` depend on.

    Without `results`, that is those that the outputs depend on, and all that touch a mutable reference.
    """
    needed = {variable for variable in results or jaxpr.outvars if not isinstance(variable, Literal)}
    live = []
    for equation in reversed(jaxpr.eqns):
        has_side_effect = not results and any(map(is_reference, equation.invars))
        if has_side_effect or needed.intersection(equation.outvars):
            needed.update(variable for variable in equation.invars if not isinstance(variable, Literal))
            live.append(equation)
    return live[::-1]


class ScanOperands(NamedTuple, Generic[Operand]):
    """The operands of a `scan`, by role."""

    consts: list[Operand]
    carry: list[Operand]
    scanned: list[Operand]


class WhileOperands(NamedTuple, Generic[Operand]):
    """The operands of a `while`, by role."""

    cond_consts: list[Operand]
    body_consts: list[Operand]
    carry: list[Operand]


def scan_arity(scan: JaxprEqn) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried."""
    return releases.scan_arity(scan.params)


def split_scan(scan: JaxprEqn, operands: list[Operand]) -> ScanOperands[Operand]:
    """Split a list that has one item for each operand of a `scan`."""
    const_count, carry_count = scan_arity(scan)
    carry_end = const_count + carry_count
    return ScanOperands(operands[:const_count], operands[const_count:carry_end], operands[carry_end:])


def split_while(loop: JaxprEqn, operands: list[Operand]) -> WhileOperands[Operand]:
    """Split a list that has one item for each operand of a `while`."""
    cond_end = loop.params["cond_nconsts"]
    body_end = cond_end + loop.params["body_nconsts"]
    return WhileOperands(operands[:cond_end], operands[cond_end:body_end], operands[body_end:])


def is_reference(variable: Any) -> bool:
    """Whether the variable is a mutable reference, such as a kernel's block, and not an array."""
    return hasattr(variable.aval, "inner_aval")


def is_integral(variable: Any) -> bool:
    """Whether the variable holds integers or booleans."""
    dtype = getattr(variable.aval, "dtype", None)
    return getattr(dtype, "kind", "f") in "biu"


def shape_of(variable: Any) -> tuple[int, ...]:
    """Return a variable's shape. One that is no array, such as a token, counts as a scalar."""
    return tuple(getattr(variable.aval, "shape", ()))


def element_count(variable: Any) -> int:
    return math.prod(shape_of(variable))


def byte_count(variable: Any) -> int:
    dtype = getattr(variable.aval, "dtype", None)
    return element_count(variable) * getattr(dtype, "itemsize", 0)
