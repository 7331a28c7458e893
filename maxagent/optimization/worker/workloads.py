"""Writing a region of a model as a workload file."""

import textwrap
from typing import Any

import numpy as np

from maxagent.judge.worker.public import all_equations
from maxagent.kernels.worker.drafter import Names, write_function_body
from maxagent.optimization.worker.probes import ProbedRegion

# The first of these primitives that a region has gives it its kind.
_KIND_BY_PRIMITIVE = {"conv_general_dilated": "convolution", "dot_general": "matmul", "reduce_sum": "reduction"}
_DEVIATION_OF_A_CONSTANT_WEIGHT = 0.02

_WORKLOAD = """\
# {owner}, at line {line} of {file!r}.

import jax
import jax.numpy as jnp
from jax import lax
{more_imports}

def create_inputs():
    keys = iter(jax.random.split(jax.random.key(0), {input_count}))

    def draw(shape, dtype, mean, deviation):
        return (mean + deviation * jax.random.normal(next(keys), shape)).astype(dtype)

    return (
{draws}
    )


def workload({arguments}):
{body}
"""


def kind_of(traced: Any) -> str:
    """A word for what a jaxpr does. A softmax between two products makes it attention."""
    primitives = [equation.primitive.name for equation in all_equations(traced.jaxpr)]
    products = [place for place, name in enumerate(primitives) if name == "dot_general"]
    if products and {"reduce_max", "exp"} <= set(primitives[products[0] : products[-1]]):
        return "attention"
    return next((kind for name, kind in _KIND_BY_PRIMITIVE.items() if name in primitives), "elementwise")


def workload_source(region: ProbedRegion, weights: list[Any]) -> str:
    """The region as plain JAX, with random inputs. Raises `CannotDraft` for an operation that cannot be written.

    `weights` has, for each input, the model's array if that input is a weight, and else None.
    """
    jaxpr = region.jaxpr_of_its_inputs
    names = Names(["create_inputs", "draw", "keys"])
    arguments = [names.fresh("x" if weight is None else "weight") for weight in weights]
    draws = [_draw_like(variable.aval, weight) for variable, weight in zip(jaxpr.invars, weights, strict=True)]
    body = write_function_body(jaxpr, arguments, names)
    binds_primitives = any("primitives." in line for line in body)
    return _WORKLOAD.format(
        owner=region.site.owner,
        line=region.site.line,
        file=region.site.file,
        more_imports="from jax.extend.core import primitives" if binds_primitives else "",
        input_count=len(draws),
        draws=textwrap.indent("\n".join(draws), " " * 8),
        arguments=", ".join(arguments),
        body=textwrap.indent("\n".join(body), " " * 4),
    )


def _draw_like(aval: Any, weight: Any) -> str:
    """The code that draws one input: a weight with the mean and spread of the model's, and any other as normal."""
    mean, deviation = 0.0, 1.0
    if weight is not None:
        values = np.asarray(weight, np.float32)
        mean, deviation = values.mean(), values.std() or _DEVIATION_OF_A_CONSTANT_WEIGHT
    return f"draw({aval.shape}, jnp.{aval.dtype}, {mean:.2g}, {deviation:.2g}),"
