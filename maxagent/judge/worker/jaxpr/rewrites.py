"""Edits to a traced program. They are how one trace serves the compiler, the interpreter and the time model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from maxagent.judge.worker.jaxpr import jax_internals, slices
from maxagent.judge.worker.jaxpr.jaxprs import has_kernel, is_kernel, opened, with_equations, with_inner_jaxprs

_WRAPPED_BODIES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call"}
_GROUP_TILE = 256
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


@functools.cache
def _some_call() -> JaxprEqn:
    return jax.make_jaxpr(jax.jit(lambda x: -x))(1.0).eqns[0]


def as_call(equation: JaxprEqn, body: ClosedJaxpr, operands: list[Any]) -> JaxprEqn:
    template = _some_call()
    params = {**template.params, "jaxpr": body}
    for name in ("in_shardings", "in_layouts", "donated_invars", "out_shardings", "out_layouts"):
        params[name] *= len(equation.outvars if name.startswith("out") else operands)
    return equation.replace(invars=operands, primitive=template.primitive, params=params)


def without_derivative_rules(equation: JaxprEqn) -> JaxprEqn:
    """Custom derivatives and batching rules are Python functions, and a finished trace has no use for them."""
    name = _WRAPPED_BODIES.get(equation.primitive.name)
    return as_call(equation, equation.params[name], equation.invars) if name else equation


def on_platform(equation: JaxprEqn, platform: str) -> JaxprEqn:
    """Settle `lax.platform_dependent`, with which a kernel could do one thing when checked and another when timed."""
    is_query = equation.primitive.name == "platform_index"
    options = equation.params["platforms"] if is_query else equation.params.get("branches_platforms")
    if options is None:
        return equation
    chosen = next(index for index, names in enumerate(options) if names is None or platform in names)
    if is_query:
        operands: list[Any] = [Literal(np.int32(number), equation.outvars[0].aval) for number in (chosen, 0)]
        return equation.replace(invars=operands, primitive=jax.lax.add_p, params={})
    return as_call(equation, equation.params["branches"][chosen], equation.invars[1:])


def expanded(jaxpr: Any, expand: Callable[[JaxprEqn], list[JaxprEqn]]) -> Any:
    """With each equation, at any depth, replaced by those that `expand` gives for it."""
    deeper = (with_inner_jaxprs(one, lambda inner: expanded(inner, expand)) for one in opened(jaxpr).eqns)
    return with_equations(jaxpr, [new for equation in deeper for new in expand(equation)])


def is_rounding_product(equation: JaxprEqn) -> bool:
    is_default = equation.params.get("precision") in (None, (jax.lax.Precision.DEFAULT,) * 2)
    return equation.primitive.name in _PRODUCTS and is_default


def as_on_chip(traced: ClosedJaxpr, mantissa_bits: int | None) -> ClosedJaxpr:
    """Make a CPU show what a chip does: products round their float32 operands, and `jnp.empty` holds garbage."""

    def rounding(operand: Any) -> JaxprEqn:
        template = jax.make_jaxpr(lambda x: jax.lax.reduce_precision(x, 8, mantissa_bits or 23))(operand.aval).eqns[0]
        return template.replace(invars=[operand], outvars=[jax.extend.core.Var(operand.aval)])

    def expand(equation: JaxprEqn) -> list[JaxprEqn]:
        name = equation.primitive.name
        if name in ("empty", "empty2"):
            aval: Any = equation.outvars[0].aval
            garbage = jnp.nan if jnp.issubdtype(aval.dtype, jnp.inexact) else 127
            return [as_call(equation, jax.make_jaxpr(lambda: jnp.full(aval.shape, garbage, aval.dtype))(), [])]
        if name == "layout_cast":  # It only places values in a GPU's registers, and the interpreter does not know it.
            return [as_call(equation, jax.make_jaxpr(lambda x: x)(equation.invars[0].aval), equation.invars)]
        if not is_rounding_product(equation) or mantissa_bits is None:
            return [equation]
        operands: list[Any] = list(equation.invars)
        roundings = {place: rounding(one) for place, one in enumerate(operands) if one.aval.dtype == jnp.float32}
        for place, added in roundings.items():
            operands[place] = added.outvars[0]
        return [*roundings.values(), equation.replace(invars=operands)]

    return expanded(traced, expand)


def with_sparse_groups(traced: ClosedJaxpr) -> ClosedJaxpr:
    """On a CPU, XLA computes a `ragged_dot` by multiplying every row with every group's matrix."""

    def expand(equation: JaxprEqn) -> list[JaxprEqn]:
        avals: list[Any] = [one.aval for one in (*equation.invars, *equation.outvars)]
        if equation.primitive.name != "ragged_dot_general" or [one.ndim for one in avals] != [2, 3, 1, 2]:
            return [equation]
        if equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0] not in (((1,), (1,)), ([1], [1])):
            return [equation]
        with equation.ctx.manager:  # It may be inside a `shard_map`.
            body = jax.make_jaxpr(functools.partial(_by_tiles, dtype=avals[3].dtype))(*avals[:3])
        return [as_call(equation, body, equation.invars)]

    return expanded(traced, expand)


def _by_tiles(left: jax.Array, right: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
    tile, ends = min(len(left), _GROUP_TILE), jnp.cumsum(sizes)

    def add_group(group: Any, out: jax.Array) -> Any:
        start, matrix = ends[group] - sizes[group], right[group]

        def add_tile(number: Any, out: jax.Array) -> jax.Array:
            first = jnp.minimum(start + number * tile, len(left) - tile)
            rows, old = (jax.lax.dynamic_slice_in_dim(one, first, tile) for one in (left, out))
            places = first + jnp.arange(tile)[:, None]
            new = jnp.where(
                (start <= places) & (places < ends[group]), jnp.dot(rows, matrix, preferred_element_type=dtype), old
            )
            return jax.lax.dynamic_update_slice_in_dim(out, new, first, 0)

        return jax.lax.fori_loop(jnp.zeros_like(start), -(-sizes[group] // tile), add_tile, out)

    return jax.lax.fori_loop(0, len(sizes), add_group, jnp.zeros((len(left), right.shape[2]), dtype))


def with_places(jaxpr: Any, file_name: str, place: str = "") -> Any:
    """With each equation's place in the kernel written into its file name, which libtpu copies into the schedule.

    A place is a path such as `/7.1/3`: equation 3 in the second jaxpr of equation 7. An equation with no jaxpr
    inside has the place of the jaxpr that holds it.
    """
    equations = []
    for index, equation in enumerate(opened(jaxpr).eqns):
        places = (f"{place}/{index}.{number}" for number in itertools.count())
        deeper = with_inner_jaxprs(equation, lambda inner, places=places: with_places(inner, file_name, next(places)))  # type: ignore[misc]
        own = place if deeper is equation else f"{place}/{index}"
        line = jax_internals.line_in(file_name, equation.source_info)
        equations.append(deeper.replace(source_info=jax_internals.origin(f"@{own}@{file_name}", line)))
    return with_equations(jaxpr, equations)


def with_kernels(traced: ClosedJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> Callable[..., Any]:
    """The traced program as a function, with `change` applied to each kernel call."""

    def retrace(inner: Any) -> Any:
        if not has_kernel(opened(inner)):
            return inner
        # Traced again because the interpreter has effects, which every enclosing jaxpr must declare.
        closed = inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())
        edited = jax.make_jaxpr(with_kernels(closed, change))(*closed.in_avals)
        return edited if closed is inner else edited.jaxpr

    def changed(one: JaxprEqn) -> JaxprEqn:
        if not slices.is_per_device(one):
            return change(one) if is_kernel(one) else with_inner_jaxprs(one, retrace)
        # Its body can be traced only where the mesh's axes have their meaning.
        body = ClosedJaxpr(opened(one.params["jaxpr"]), ())
        mapped = slices.per_device(one, lambda *shards: with_kernels(body, change)(*shards))
        return as_call(one, jax.make_jaxpr(mapped)(*(operand.aval for operand in one.invars)), one.invars)

    return jaxpr_as_fun(with_equations(traced, list(map(changed, traced.jaxpr.eqns))))


def with_params(equation: JaxprEqn, **params: Any) -> JaxprEqn:
    return equation.replace(params={**equation.params, **params})
