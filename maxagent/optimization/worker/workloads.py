"""A region of a model as a workload file."""

import textwrap
from typing import Any

import numpy as np

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.kernels.worker.drafter import Names, write_function_body
from maxagent.optimization.worker.probes import Region


def kind_of(traced: Any) -> str:
    names = [one.primitive.name for one in jaxprs.all_equations(traced.jaxpr)]
    products = [place for place, name in enumerate(names) if name == "dot_general"]
    if products and {"reduce_max", "exp"} <= set(names[products[0] : products[-1]]):
        return "attention"
    kinds = {"conv_general_dilated": "convolution", "dot_general": "matmul", "reduce_sum": "reduction"}
    return next((kind for name, kind in kinds.items() if name in names), "elementwise")


def workload_source(region: Region, weights: list[Any]) -> str:
    """Raises `CannotDraft`. `weights` has, for each input, the model's array if it is one, and else None."""
    jaxpr, names = region.traced.jaxpr, Names(["create_inputs", "draw", "keys"])
    arguments = [names.fresh("x" if weight is None else "weight") for weight in weights]
    draws = []
    for variable, weight in zip(jaxpr.constvars, weights, strict=True):
        sample = np.asarray(weight, np.float32) if weight is not None else np.array([-1.0, 1.0])
        draws.append(
            f"draw({variable.aval.shape}, jnp.{variable.aval.dtype}, {sample.mean():.2g}, {sample.std() or 0.02:.2g}),"
        )
    lines = write_function_body(jaxpr.replace(constvars=[], invars=list(jaxpr.constvars)), arguments, names)
    return f"""# {region.site.owner}, at line {region.site.line} of {region.site.file!r}.

import jax
import jax.numpy as jnp
from jax import lax
{"from jax.extend.core import primitives" * any("primitives." in line for line in lines)}

def create_inputs():
    keys = iter(jax.random.split(jax.random.key(0), {len(draws)}))

    def draw(shape, dtype, mean, deviation):
        return (mean + deviation * jax.random.normal(next(keys), shape)).astype(dtype)

    return (
{textwrap.indent(chr(10).join(draws), " " * 8)}
    )


def workload({", ".join(arguments)}):
{textwrap.indent(chr(10).join(lines), " " * 4)}
"""
