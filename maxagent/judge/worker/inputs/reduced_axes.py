"""Along which axes of its inputs a reference takes statistics. Those make the rows that variants give a structure."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.dataflow import Dataflow

# For each axis of a value, the inputs' axes that run along it, as (input, axis).
Origin = frozenset[tuple[int, int]]
Origins = tuple[Origin, ...]

_SELECTIONS = ("argm", "sort", "top_k", "approx_top_k")
_REDUCTIONS = ("reduce_", "cum", *_SELECTIONS)


@dataclass
class InputAxes:
    """By input."""

    # Those of the first reduction, scan or sort that it reaches. Matrix products do not count.
    reduced: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Those along which lie the tokens that each make a choice, as of experts.
    routed: dict[int, tuple[int, ...]] = field(default_factory=dict)


def input_axes(jaxpr: Jaxpr) -> InputAxes:
    flow = _AxisFlow()
    ranks = (len(_shape(variable)) for variable in jaxpr.invars)
    flow.run(jaxpr, [tuple(frozenset({(index, axis)}) for axis in range(rank)) for index, rank in enumerate(ranks)])
    return flow.axes


def ranks_probabilities(jaxpr: Jaxpr) -> bool:
    """Whether it chooses after a softmax or a sigmoid, whose rounding makes ties of extreme or tiny logits."""
    names = (equation.primitive.name for equation in jaxprs.all_equations(jaxpr))
    later = itertools.dropwhile(lambda name: name not in ("exp", "logistic"), names)
    return any(name.startswith(_SELECTIONS) for name in later)


def has_reductions(jaxpr: Jaxpr) -> bool:
    """Of floats. A loop may be one too."""
    equations = (one for one in jaxprs.all_equations(jaxpr) if not all(map(jaxprs.is_integral, one.invars)))
    return any(equation.primitive.name.startswith((*_REDUCTIONS, "scan", "while", "scatter")) for equation in equations)


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def _with_rank(origins: Origins, rank: int) -> Origins:
    """Aligned at the last axis, since a scan takes away or adds the first."""
    return ((frozenset(),) * rank + origins)[len(origins) :]


class _AxisFlow(Dataflow[Origins]):
    def __init__(self) -> None:
        self.axes = InputAxes()
        self._choosers: Origins = ()  # The axes that the latest selection left.

    def of_constant(self, variable: Any) -> Origins:
        return ()

    def merged(self, facts: Sequence[Origins]) -> Origins:
        rank = max(map(len, facts), default=0)
        aligned = (_with_rank(origins, rank) for origins in facts)
        return tuple(frozenset().union(*along) for along in zip(*aligned, strict=True))

    def of_result(self, equation: JaxprEqn, operands: list[Origins]) -> Origins:
        if not operands or not equation.outvars:
            return ()
        name, params, shape = equation.primitive.name, equation.params, _shape(equation.outvars[0])
        operands = [_with_rank(fact, len(_shape(one))) for fact, one in zip(operands, equation.invars, strict=True)]
        first = operands[0]
        if name.startswith(("eq", "gather", "scatter")) and any(map(jaxprs.is_integral, equation.invars)):
            _record(self.axes.routed, self._choosers)  # The choice is acted on.
        if name.startswith(_REDUCTIONS) and (axes := _axes_of(equation)):
            _record(self.axes.reduced, [first[axis] for axis in axes])
            if name.startswith(_SELECTIONS) and not jaxprs.is_integral(equation.invars[0]):
                self._choosers = _without(first, axes)
            return first if len(shape) == len(first) else _without(first, axes)
        if name == "broadcast_in_dim":
            placed = dict(zip(params["broadcast_dimensions"], first, strict=True))
            return tuple(placed.get(axis, frozenset()) for axis in range(len(shape)))
        if name == "transpose":
            return tuple(first[axis] for axis in params["permutation"])
        if name in ("reshape", "squeeze"):
            return _reshaped(first, _shape(equation.invars[0]), shape)
        if name == "dot_general":
            summed, batch = params["dimension_numbers"]
            shared = [first[left] | operands[1][right] for left, right in zip(*batch, strict=True)]
            left, right = (_without(operands[side], (*summed[side], *batch[side])) for side in (0, 1))
            return (*shared, *left, *right)
        if name == "conv_general_dilated":
            image, kernel, result = params["dimension_numbers"]  # Each lists its batch, feature and spatial axes.
            placed = {to: first[axis] for axis, to in zip(image, result, strict=True)}
            placed[result[1]] = operands[1][kernel[0]]
            return tuple(placed[axis] for axis in range(len(shape)))
        if name in ("gather", "ragged_dot_general") or name.startswith("scatter"):
            return ()
        return self.merged([origins for origins in operands if len(origins) == len(shape)])


def _record(axes: dict[int, tuple[int, ...]], origins: Sequence[Origin]) -> None:
    """Unless an input has some already."""
    for index, pairs in itertools.groupby(sorted(frozenset().union(*origins)), key=lambda pair: pair[0]):
        axes.setdefault(index, tuple(axis for _, axis in pairs))


def _axes_of(equation: JaxprEqn) -> list[int]:
    params = equation.params
    single = [params[name] for name in ("axis", "dimension", "reduction_dimension") if name in params]
    pooled = [axis for axis, size in enumerate(params.get("window_dimensions", ())) if size > 1]
    return [*params.get("axes", ()), *single, *pooled]


def _without(origins: Origins, axes: Sequence[int]) -> Origins:
    return tuple(origin for axis, origin in enumerate(origins) if axis not in axes)


def _reshaped(origins: Origins, before: tuple[int, ...], after: tuple[int, ...]) -> Origins:
    """A new axis runs along each old one whose range of strides overlaps its own."""

    def strides(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]

    old = list(zip(origins, strides(before), strict=True))
    return tuple(
        frozenset().union(*(origin for origin, (start, stop) in old if max(start, low) < min(stop, high)))
        for low, high in strides(after)
    )
