"""Edits to a traced program. They are how one trace serves the compiler, the interpreter and the time model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from maxagent.judge.worker.jaxpr import jax_internals, slices
from maxagent.judge.worker.jaxpr.jaxprs import has_kernel, is_kernel, opened, with_equations, with_inner_jaxprs

# For each primitive that attaches a custom rule to a function, the parameter that holds the function itself.
_WRAPPED_BODIES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call"}
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_FLOAT32_EXPONENT_BITS, _FLOAT32_MANTISSA_BITS = 8, 23
_INTEGER_GARBAGE = 127  # It fits every integer type of a byte or more.
_ROWS_PER_TILE = 256


def expanded(jaxpr: Any, expand: Callable[[JaxprEqn], list[JaxprEqn]]) -> Any:
    """Replace each equation, at any depth, by those that `expand` gives for it."""
    equations = []
    for equation in opened(jaxpr).eqns:
        equations += expand(with_inner_jaxprs(equation, lambda inner: expanded(inner, expand)))
    return with_equations(jaxpr, equations)


def with_params(equation: JaxprEqn, **params: Any) -> JaxprEqn:
    return equation.replace(params={**equation.params, **params})


def as_call(equation: JaxprEqn, body: ClosedJaxpr, operands: list[Any]) -> JaxprEqn:
    """Return an equation that computes the results of `equation` by calling `body` on `operands`."""
    template = _call_template()
    params = {**template.params, "jaxpr": body}
    # The template has one operand and one result, and these parameters need an entry for each.
    for name in ("in_shardings", "in_layouts", "donated_invars"):
        params[name] *= len(operands)
    for name in ("out_shardings", "out_layouts"):
        params[name] *= len(equation.outvars)
    return equation.replace(invars=operands, primitive=template.primitive, params=params)


@functools.cache
def _call_template() -> JaxprEqn:
    """Trace a `jit` call, whose many private parameters then need not be spelled out here."""
    return jax.make_jaxpr(jax.jit(lambda x: -x))(1.0).eqns[0]


def without_derivative_rules(equation: JaxprEqn) -> JaxprEqn:
    """Drop a custom derivative or batching rule. It is a Python function, and a finished trace has no use for it."""
    body_parameter = _WRAPPED_BODIES.get(equation.primitive.name)
    if body_parameter is None:
        return equation
    return as_call(equation, equation.params[body_parameter], equation.invars)


def on_platform(equation: JaxprEqn, platform: str) -> JaxprEqn:
    """Resolve `lax.platform_dependent`, with which a kernel could do one thing when checked and another when timed."""
    is_query = equation.primitive.name == "platform_index"
    options = equation.params["platforms"] if is_query else equation.params.get("branches_platforms")
    if options is None:
        return equation
    chosen = next(index for index, platforms in enumerate(options) if platforms is None or platform in platforms)
    if is_query:  # A jaxpr has no plain assignment, so the answer is written as `chosen + 0`.
        operands: list[Any] = [Literal(np.int32(number), equation.outvars[0].aval) for number in (chosen, 0)]
        return equation.replace(invars=operands, primitive=jax.lax.add_p, params={})
    return as_call(equation, equation.params["branches"][chosen], equation.invars[1:])


def is_rounding_product(equation: JaxprEqn) -> bool:
    """Whether it is a matrix product at default precision, for which a chip rounds float32 operands."""
    is_default = equation.params.get("precision") in (None, (jax.lax.Precision.DEFAULT,) * 2)
    return equation.primitive.name in _PRODUCTS and is_default


def as_on_chip(traced: ClosedJaxpr, mantissa_bits: int | None) -> ClosedJaxpr:
    """Make a CPU show what a chip does: products round their float32 operands, and `jnp.empty` holds garbage.

    If `mantissa_bits` is None, nothing is rounded.
    """

    def expand(equation: JaxprEqn) -> list[JaxprEqn]:
        name = equation.primitive.name
        if name in ("empty", "empty2"):
            return [_filled_with_garbage(equation)]
        if name == "layout_cast":  # It only places values in a GPU's registers, and the interpreter does not know it.
            identity = jax.make_jaxpr(lambda x: x)(equation.invars[0].aval)
            return [as_call(equation, identity, equation.invars)]
        if mantissa_bits is not None and is_rounding_product(equation):
            return _with_rounded_operands(equation, mantissa_bits or _FLOAT32_MANTISSA_BITS)
        return [equation]

    return expanded(traced, expand)


def _filled_with_garbage(empty: JaxprEqn) -> JaxprEqn:
    aval: Any = empty.outvars[0].aval
    garbage = jnp.nan if jnp.issubdtype(aval.dtype, jnp.inexact) else _INTEGER_GARBAGE
    return as_call(empty, jax.make_jaxpr(lambda: jnp.full(aval.shape, garbage, aval.dtype))(), [])


def _with_rounded_operands(product: JaxprEqn, mantissa_bits: int) -> list[JaxprEqn]:
    """Return equations that round the product's float32 operands, and then the product of those."""
    trace_rounding = jax.make_jaxpr(lambda x: jax.lax.reduce_precision(x, _FLOAT32_EXPONENT_BITS, mantissa_bits))
    operands: list[Any] = list(product.invars)
    roundings = []
    for position, operand in enumerate(operands):
        if operand.aval.dtype == jnp.float32:
            rounded = Var(operand.aval)
            roundings.append(trace_rounding(operand.aval).eqns[0].replace(invars=[operand], outvars=[rounded]))
            operands[position] = rounded
    return [*roundings, product.replace(invars=operands)]


def with_sparse_groups(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Make each `ragged_dot` affordable on a CPU, where XLA would multiply every row with every group's matrix."""

    def expand(equation: JaxprEqn) -> list[JaxprEqn]:
        if not _is_plain_ragged_dot(equation):
            return [equation]
        result: Any = equation.outvars[0].aval
        by_tiles = functools.partial(_ragged_dot_by_tiles, dtype=result.dtype)
        with equation.ctx.manager:  # It may be inside a `shard_map`.
            body = jax.make_jaxpr(by_tiles)(*(operand.aval for operand in equation.invars))
        return [as_call(equation, body, equation.invars)]

    return expanded(traced, expand)


def _is_plain_ragged_dot(equation: JaxprEqn) -> bool:
    """Whether it maps `[rows, k]`, `[groups, k, n]` and the groups' sizes to `[rows, n]`."""
    if equation.primitive.name != "ragged_dot_general":
        return False
    avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    contracted = equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0]
    return [aval.ndim for aval in avals] == [2, 3, 1, 2] and contracted in (((1,), (1,)), ([1], [1]))


def _ragged_dot_by_tiles(left: jax.Array, right: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
    """Multiply each group's matrix with only those tiles of rows that the group covers."""
    tile_rows = min(len(left), _ROWS_PER_TILE)
    ends = jnp.cumsum(sizes)

    def write_group(group: Any, out: jax.Array) -> Any:
        start, matrix = ends[group] - sizes[group], right[group]

        def write_tile(number: Any, out: jax.Array) -> jax.Array:
            first_row = jnp.minimum(start + number * tile_rows, len(left) - tile_rows)
            rows = jax.lax.dynamic_slice_in_dim(left, first_row, tile_rows)
            old = jax.lax.dynamic_slice_in_dim(out, first_row, tile_rows)
            row_numbers = first_row + jnp.arange(tile_rows)[:, None]
            is_in_group = (start <= row_numbers) & (row_numbers < ends[group])
            new = jnp.where(is_in_group, jnp.dot(rows, matrix, preferred_element_type=dtype), old)
            return jax.lax.dynamic_update_slice_in_dim(out, new, first_row, 0)

        tile_count = -(-sizes[group] // tile_rows)
        return jax.lax.fori_loop(jnp.zeros_like(start), tile_count, write_tile, out)

    return jax.lax.fori_loop(0, len(sizes), write_group, jnp.zeros((len(left), right.shape[2]), dtype))


def with_places(jaxpr: Any, file_name: str, place: str = "") -> Any:
    """Write each equation's place in the kernel into its file name, which libtpu copies into its schedule.

    A place is a path such as `/7.1/3`: equation 3 in the second jaxpr of equation 7. An equation with no jaxpr
    inside has the place of the jaxpr that holds it.
    """
    equations = []
    for index, equation in enumerate(opened(jaxpr).eqns):
        marked = _with_places_inside(equation, file_name, f"{place}/{index}")
        holds_jaxprs = marked is not equation
        own_place = f"{place}/{index}" if holds_jaxprs else place
        line = jax_internals.kernel_line(equation.source_info)
        equations.append(marked.replace(source_info=jax_internals.origin(f"@{own_place}@{file_name}", line)))
    return with_equations(jaxpr, equations)


def _with_places_inside(equation: JaxprEqn, file_name: str, place: str) -> JaxprEqn:
    numbers = itertools.count()
    return with_inner_jaxprs(equation, lambda inner: with_places(inner, file_name, f"{place}.{next(numbers)}"))


def with_kernels(traced: ClosedJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> Callable[..., Any]:
    """Return the traced program as a function, with `change` applied to each kernel call."""

    def retrace(inner: Any) -> Any:
        if not has_kernel(opened(inner)):
            return inner
        # It is traced again because the interpreter has effects, which every enclosing jaxpr must declare.
        closed = inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())
        edited = jax.make_jaxpr(with_kernels(closed, change))(*closed.in_avals)
        return edited if closed is inner else edited.jaxpr

    def retrace_shard_map(equation: JaxprEqn) -> JaxprEqn:
        # Its body can be traced only where the mesh's axes have their meaning.
        body = ClosedJaxpr(opened(equation.params["jaxpr"]), ())
        mapped = slices.per_device(equation, lambda *shards: with_kernels(body, change)(*shards))
        avals = [operand.aval for operand in equation.invars]
        return as_call(equation, jax.make_jaxpr(mapped)(*avals), equation.invars)

    def changed(equation: JaxprEqn) -> JaxprEqn:
        if slices.is_per_device(equation):
            return retrace_shard_map(equation)
        if is_kernel(equation):
            return change(equation)
        return with_inner_jaxprs(equation, retrace)

    return jaxpr_as_fun(with_equations(traced, list(map(changed, traced.jaxpr.eqns))))
