"""Along which axes of its inputs a reference takes statistics. Those make the rows that variants give a structure."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.dataflow import Dataflow

# The inputs' axes that run along one axis of a value, as pairs of the input's position and its axis.
Origin = frozenset[tuple[int, int]]
Origins = tuple[Origin, ...]  # One for each axis of a value.

# These are prefixes of the primitives' names.
_SELECTIONS = ("argmax", "argmin", "sort", "top_k", "approx_top_k")
_REDUCTIONS = ("reduce_", "cum", *_SELECTIONS)


@dataclass
class InputAxes:
    """The axes of each input that have a special role, by the input's position."""

    # Those of the first reduction, scan or sort that it reaches. Matrix products do not count.
    reduced: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Those along which lie the tokens that each make a choice, as of experts.
    routed: dict[int, tuple[int, ...]] = field(default_factory=dict)


def input_axes(jaxpr: Jaxpr) -> InputAxes:
    arguments = []
    for index, variable in enumerate(jaxpr.invars):
        rank = len(jaxprs.shape_of(variable))
        arguments.append(tuple(frozenset({(index, axis)}) for axis in range(rank)))
    flow = _AxisFlow()
    flow.run(jaxpr, arguments)
    return flow.axes


def ranks_probabilities(jaxpr: Jaxpr) -> bool:
    """Whether a program chooses after a softmax or a sigmoid, whose rounding makes ties of extreme or tiny logits."""
    names = (equation.primitive.name for equation in jaxprs.all_equations(jaxpr))
    after_exponential = itertools.dropwhile(lambda name: name not in ("exp", "logistic"), names)
    return any(name.startswith(_SELECTIONS) for name in after_exponential)


def has_reductions(jaxpr: Jaxpr) -> bool:
    """Whether a program reduces floats. A loop or a scatter may do so too."""
    for equation in jaxprs.all_equations(jaxpr):
        takes_floats = not all(map(jaxprs.is_integral, equation.invars))
        if takes_floats and equation.primitive.name.startswith((*_REDUCTIONS, "scan", "while", "scatter")):
            return True
    return False


class _AxisFlow(Dataflow[Origins]):
    """Follows the inputs' axes through the reference, and notes their roles in `axes`."""

    def __init__(self) -> None:
        self.axes = InputAxes()
        self._token_axes: Origins = ()  # The axes that the latest selection among floats left.

    def of_constant(self, variable: Any) -> Origins:
        return ()

    def merged(self, facts: Sequence[Origins]) -> Origins:
        rank = max(map(len, facts), default=0)
        aligned = [_with_rank(origins, rank) for origins in facts]
        return tuple(frozenset().union(*along_axis) for along_axis in zip(*aligned, strict=True))

    def of_result(self, equation: JaxprEqn, operands: list[Origins]) -> Origins:
        if not operands or not equation.outvars:
            return ()
        operands = [
            _with_rank(origins, len(jaxprs.shape_of(variable)))
            for origins, variable in zip(operands, equation.invars, strict=True)
        ]
        name = equation.primitive.name
        acts_on_a_choice = name.startswith(("eq", "gather", "scatter")) and any(
            map(jaxprs.is_integral, equation.invars)
        )
        if acts_on_a_choice:
            _record(self.axes.routed, self._token_axes)
        if name.startswith(_REDUCTIONS) and (axes := _reduced_axes(equation)):
            return self._reduce(equation, operands[0], axes)
        return self._rearrange(equation, operands)

    def _reduce(self, equation: JaxprEqn, operand: Origins, axes: list[int]) -> Origins:
        _record(self.axes.reduced, [operand[axis] for axis in axes])
        if equation.primitive.name.startswith(_SELECTIONS) and not jaxprs.is_integral(equation.invars[0]):
            self._token_axes = _without(operand, axes)
        keeps_rank = len(jaxprs.shape_of(equation.outvars[0])) == len(operand)
        return operand if keeps_rank else _without(operand, axes)

    def _rearrange(self, equation: JaxprEqn, operands: list[Origins]) -> Origins:
        """Return the origins of the result of any operation that is no reduction."""
        name, params = equation.primitive.name, equation.params
        first, shape = operands[0], jaxprs.shape_of(equation.outvars[0])
        if name == "broadcast_in_dim":
            placed = dict(zip(params["broadcast_dimensions"], first, strict=True))
            return tuple(placed.get(axis, frozenset()) for axis in range(len(shape)))
        if name == "transpose":
            return tuple(first[axis] for axis in params["permutation"])
        if name in ("reshape", "squeeze"):
            return _after_reshape(first, jaxprs.shape_of(equation.invars[0]), shape)
        if name == "dot_general":
            return _after_product(first, operands[1], params["dimension_numbers"])
        if name == "conv_general_dilated":
            return _after_convolution(first, operands[1], params["dimension_numbers"])
        if name in ("gather", "ragged_dot_general") or name.startswith("scatter"):
            return ()
        return self.merged([origins for origins in operands if len(origins) == len(shape)])


def _record(axes_by_input: dict[int, tuple[int, ...]], origins: Sequence[Origin]) -> None:
    """Record the axes in `origins` for each input that has none yet."""
    pairs = sorted(frozenset().union(*origins))
    for index, own_pairs in itertools.groupby(pairs, key=lambda pair: pair[0]):
        axes_by_input.setdefault(index, tuple(axis for _, axis in own_pairs))


def _reduced_axes(equation: JaxprEqn) -> list[int]:
    params = equation.params
    single = [params[name] for name in ("axis", "dimension", "reduction_dimension") if name in params]
    pooled = [axis for axis, size in enumerate(params.get("window_dimensions", ())) if size > 1]
    return [*params.get("axes", ()), *single, *pooled]


def _with_rank(origins: Origins, rank: int) -> Origins:
    """Add or drop leading axes, as a scan does with what it scans."""
    padded: Origins = (frozenset(),) * rank + origins
    return padded[len(padded) - rank :]


def _without(origins: Origins, axes: Sequence[int]) -> Origins:
    return tuple(origin for axis, origin in enumerate(origins) if axis not in axes)


def _after_product(left: Origins, right: Origins, dimension_numbers: Any) -> Origins:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    batch = [left[left_axis] | right[right_axis] for left_axis, right_axis in zip(left_batch, right_batch, strict=True)]
    return (*batch, *_without(left, (*left_summed, *left_batch)), *_without(right, (*right_summed, *right_batch)))


def _after_convolution(image: Origins, kernel: Origins, dimension_numbers: Any) -> Origins:
    # The image and the result list their batch, feature and spatial axes. The kernel lists its output features first.
    image_axes, kernel_axes, result_axes = dimension_numbers
    placed = {result_axis: image[axis] for axis, result_axis in zip(image_axes, result_axes, strict=True)}
    placed[result_axes[1]] = kernel[kernel_axes[0]]
    return tuple(placed[axis] for axis in range(len(result_axes)))


def _after_reshape(origins: Origins, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Origins:
    """A new axis runs along each old one whose range of strides overlaps its own."""
    old_axes = list(zip(origins, _stride_ranges(old_shape), strict=True))
    reshaped = []
    for new in _stride_ranges(new_shape):
        overlapping = [origin for origin, old in old_axes if max(old.start, new.start) < min(old.stop, new.stop)]
        reshaped.append(frozenset().union(*overlapping))
    return tuple(reshaped)


def _stride_ranges(shape: tuple[int, ...]) -> list[range]:
    """Return, for each axis, the range from its own stride to that of the axis before it."""
    return [range(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]
