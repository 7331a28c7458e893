"""Writing a region of a model as a workload file."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from maxagent.judge.worker.public import all_equations
from maxagent.kernels.worker.drafter import Names, Size, formula, write_function_body
from maxagent.optimization.protocol.profiles import SourceSite
from maxagent.optimization.worker.draws import draw_like

# The first of these primitives that a region has gives it its kind.
_KIND_BY_PRIMITIVE = {
    "ragged_dot_general": "experts",
    "conv_general_dilated": "convolution",
    "dot_general": "matmul",
    "reduce_sum": "reduction",
}

_WORKLOAD = """\
# {owner}, at line {line} of {file!r}.

import jax
import jax.numpy as jnp
from jax import lax
{more_imports}
CONFIG = {config}


def create_inputs():
{config_lines}
    keys = iter(jax.random.split(jax.random.key(0), {input_count}))

    def normal(shape, dtype, mean, deviation):
        return (mean + deviation * jax.random.normal(next(keys), shape)).astype(dtype)

    return (
{draws}
    )


def workload({arguments}):
{body}
"""


class InputAxis(NamedTuple):
    """An axis of one of a region's inputs."""

    input: int
    axis: int


class RegionInput(NamedTuple):
    """`seen` is the model's own array, for a weight and for what is not floats. For an activation it is None."""

    seen: Any
    is_weight: bool


def kind_of(traced: Any) -> str:
    """A word for what a jaxpr does. A softmax between two products makes it attention."""
    primitives = [equation.primitive.name for equation in all_equations(traced.jaxpr)]
    products = [place for place, name in enumerate(primitives) if name == "dot_general"]
    if products and {"reduce_max", "exp"} <= set(primitives[products[0] : products[-1]]):
        return "attention"
    return next((kind for name, kind in _KIND_BY_PRIMITIVE.items() if name in primitives), "elementwise")


def lengths_along(jaxprs: Sequence[Any], axis: InputAxis) -> Size:
    return Size.of(jaxpr.invars[axis.input].aval.shape[axis.axis] for jaxpr in jaxprs)


@dataclass(frozen=True)
class WorkloadWriter:
    """Writes one region as plain JAX, with random inputs. `sizes` name the axes that follow the batch or the length."""

    site: SourceSite
    inputs: Sequence[RegionInput]
    sizes: Mapping[str, InputAxis]

    def source(self, jaxprs: Sequence[Any], seen_in: Any) -> str:
        """The file at the first jaxpr's shape, for all that the others show. `seen_in` has the example's shape.

        Raises `CannotDraft` for an operation that cannot be written, and `Unexplained` for a number.
        """
        names = Names(["create_inputs", "normal", "keys", *self.sizes])
        arguments = [names.fresh(_noun(*pair)) for pair in zip(seen_in.invars, self.inputs, strict=True)]
        varying = {
            size: name for name, axis in self.sizes.items() if not (size := lengths_along(jaxprs, axis)).is_fixed
        }
        places = {name: self.sizes[name] for name in varying.values()}
        body = [f"{name} = {arguments[place.input]}.shape[{place.axis}]" for name, place in places.items()]
        body += write_function_body(jaxprs, arguments, varying, names)

        # Every long axis gets a name, because the judge makes a workload smaller through those.
        config = {name: size.full for size, name in varying.items()}
        shapes = []
        for number, variable in enumerate(seen_in.invars):
            sizes = [lengths_along(jaxprs, InputAxis(number, axis)) for axis in range(variable.aval.ndim)]
            fixed = {size: f"size_{size.full}" for size in sizes if size.is_fixed and size.full > 2}
            config |= {name: size.full for size, name in fixed.items()}
            shapes.append([fixed.get(size) or formula(size, varying) for size in sizes])
        return _WORKLOAD.format(
            owner=self.site.owner,
            line=self.site.line,
            file=self.site.file,
            more_imports="from jax.extend.core import primitives\n" if "primitives." in "".join(body) else "",
            config=json.dumps(config),
            config_lines=textwrap.indent("\n".join(f'{name} = CONFIG["{name}"]' for name in config), " " * 4),
            input_count=len(arguments),
            draws=textwrap.indent("\n".join(self._draws(seen_in, shapes)), " " * 8),
            arguments=", ".join(arguments),
            body=textwrap.indent("\n".join(body), " " * 4),
        )

    def _draws(self, seen_in: Any, shapes: list[list[str]]) -> list[str]:
        avals = [variable.aval for variable in seen_in.invars]
        lengths: dict[int, str] = {}
        for aval, shape in zip(avals, shapes, strict=True):
            lengths |= zip(aval.shape, shape, strict=True)
        return [
            f"{draw_like(aval.dtype, shape, given.seen, lengths)},"
            for aval, shape, given in zip(avals, shapes, self.inputs, strict=True)
        ]


def _noun(variable: Any, given: RegionInput) -> str:
    if jnp.issubdtype(variable.aval.dtype, jnp.floating):
        return "weight" if given.is_weight else "x"
    return "mask" if variable.aval.dtype == bool else "indices"
