"""Following axes through a traced program, to find those that are the same axis and what is done with each.

Axes are joined by the operations that pair them, never by their sizes. A slice, a part of a split, and the innermost
factor of a reshape all count as the axis that they came from, so that a fused projection behaves as its parts would.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.core import Literal as Constant

from maxagent.sandbox.worker.releases import scan_arity

Use = Literal[
    "looked_up",  # A table's rows are chosen by an input.
    "embedding",  # It is the axis along those rows.
    "stacked",  # It counts whole matrices, or the scores by which some of them are chosen.
    "contracted",  # A weight is multiplied along it.
    "residual",  # After that, something that was computed from it is added back to it.
    "attended",  # It is in a product of two activations.
    "in_channels",
    "out_channels",
    "window",
]


class Axis:
    """A set of axes that are known to be the same, as a node of a union-find structure."""

    def __init__(self) -> None:
        self._parent = self
        self._uses: set[Use] = set()

    @property
    def root(self) -> "Axis":
        """The one that stands for the whole set."""
        axis = self
        while axis._parent is not axis:
            axis._parent = axis._parent._parent
            axis = axis._parent
        return axis

    @property
    def uses(self) -> set[Use]:
        return self.root._uses

    def join(self, other: "Axis") -> None:
        if self.root is not other.root:
            self.uses.update(other.uses)
            other.root._parent = self.root


@dataclass(frozen=True)
class Value:
    """What is known of one array. A weight comes from parameters, and an activation from the inputs too."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    itemsize: int
    from_parameters: bool = False
    from_inputs: bool = False
    depth: int = 0  # The most products with weights on any path to it.

    @classmethod
    def fresh(cls, array: Any, *, from_parameters: bool = False, from_inputs: bool = False, depth: int = 0) -> "Value":
        """The value of an array or of an abstract one, with axes that are no other's yet."""
        shape, itemsize = tuple(getattr(array, "shape", ())), array.dtype.itemsize if hasattr(array, "dtype") else 0
        return cls(shape, tuple(Axis() for _ in shape), itemsize, from_parameters, from_inputs, depth)

    @property
    def is_weight(self) -> bool:
        return self.from_parameters and not self.from_inputs

    def long_axes(self, places: Sequence[int]) -> list[Axis]:
        return [self.axes[place] for place in places if self.shape[place] > 1]


@dataclass(frozen=True)
class Projection:
    """A product with a weight, from the `source` axis of an activation to the `target` axis of the result."""

    source: Axis
    target: Axis


@dataclass
class AxisFlow:
    """Walks a program. Afterwards each `Axis` has its uses, and `projections` has the products in their order."""

    projections: list[Projection] = field(default_factory=list)
    operations: list[list[Value]] = field(default_factory=list)  # The operands and results of each.
    _reshaped: dict[tuple[Axis, int], Axis] = field(default_factory=dict)  # By its outermost factor and its size.

    def follow(self, program: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The values that the program returns."""
        jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Value:
            known = None if isinstance(atom, Constant) else values.get(atom)
            return known or Value.fresh(atom.aval)

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            results = self._results(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
            self.operations.append([*operands, *results])
        return list(map(read, jaxpr.outvars))

    def with_factors(self, roots: set[Axis]) -> set[Axis]:
        """These axes, and the outermost factors into which they were reshaped, such as the count of heads."""
        return roots | {factor.root for (factor, _), whole in self._reshaped.items() if whole.root in roots}

    def _results(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, parameters = equation.primitive.name, equation.params
        fresh = functools.partial(
            Value.fresh,
            from_parameters=any(operand.from_parameters for operand in operands),
            from_inputs=any(operand.from_inputs for operand in operands),
            depth=max((operand.depth for operand in operands), default=0),
        )
        results = [fresh(variable.aval) for variable in equation.outvars]
        match name:
            case "scan":
                return self._scan(parameters, operands, results)
            case "while":
                carried = operands[len(operands) - len(results) :]
                _join_all(carried, self.follow(parameters["body_jaxpr"], operands[parameters["cond_nconsts"] :]))
                _join_all(carried, results)
            case "cond":
                for branch in parameters["branches"]:
                    returned = self.follow(branch, operands[1:])
                    _join_all(returned, results)
                    results = [
                        replace(new, depth=max(new.depth, own.depth))
                        for new, own in zip(results, returned, strict=True)
                    ]
            case "dot_general":
                return [self._product(operands[0], operands[1], results[0], parameters["dimension_numbers"])]
            case "ragged_dot_general":
                numbers = parameters["ragged_dot_dimension_numbers"]
                groups = numbers.rhs_group_dimensions
                return [self._product(operands[0], operands[1], results[0], numbers.dot_dimension_numbers, groups)]
            case "conv_general_dilated":
                return [_convolution(operands[0], operands[1], results[0], parameters)]
            case "gather":
                return [_gather(operands[0], operands[1], results[0], parameters)]
            case "reshape":
                self._reshape(operands[0], results[0])
            case "broadcast_in_dim":
                _join(operands[0], results[0], enumerate(parameters["broadcast_dimensions"]))
            case "transpose":
                _join(results[0], operands[0], enumerate(parameters["permutation"]))
            case "squeeze":
                _join(results[0], operands[0], enumerate(_others(operands[0], parameters["dimensions"])))
            case "stack":
                for operand in operands:
                    _join(operand, results[0], enumerate(_others(results[0], [parameters["axis"]])))
            case "unstack":
                for result in results:
                    _join(result, operands[0], enumerate(_others(operands[0], [parameters["axis"]])))
            case "top_k":
                _mark(operands[0].axes[parameters["axis"] :][:1], "stacked")
            case _ if name.startswith("scatter"):
                _scatter(operands[0], operands[2], results[0], parameters["dimension_numbers"])
            case _ if "axes" in parameters and name.startswith(("reduce_", "arg")):
                _join(results[0], operands[0], enumerate(_others(operands[0], parameters["axes"])))
            case _ if called := _called_program(parameters, len(operands)):
                return self.follow(called, operands)
            case _:
                _axis_by_axis(name, operands, results)
        return results

    def _scan(self, parameters: dict[str, Any], operands: list[Value], results: list[Value]) -> list[Value]:
        first_carried, carried_count = scan_arity(parameters)
        first_scanned = first_carried + carried_count
        # After the first step, what is carried depends on all that the results do.
        carried = [
            replace(start, from_parameters=end.from_parameters, from_inputs=end.from_inputs)
            for start, end in zip(operands[first_carried:first_scanned], results, strict=False)
        ]
        rows = [replace(value, shape=value.shape[1:], axes=value.axes[1:]) for value in operands[first_scanned:]]
        returned = self.follow(parameters["jaxpr"], [*operands[:first_carried], *carried, *rows])
        _join_all(carried, returned[:carried_count])
        stacked = [
            replace(row, shape=result.shape, axes=(Axis(), *row.axes))
            for row, result in zip(returned[carried_count:], results[carried_count:], strict=True)
        ]
        return [*returned[:carried_count], *stacked]

    def _product(self, left: Value, right: Value, result: Value, numbers: Any, groups: Sequence[int] = ()) -> Value:
        (left_summed, right_summed), (left_batch, right_batch) = numbers
        left_free = _others(left, [*left_summed, *left_batch])
        right_free = _others(right, [*right_summed, *right_batch, *groups])
        _join(left, right, zip([*left_summed, *left_batch], [*right_summed, *right_batch], strict=True))
        _join(result, left, enumerate([*left_batch, *left_free]))
        _join(result, right, enumerate(right_free, len(left_batch) + len(left_free)))
        if left.from_inputs and right.from_inputs:
            _mark([*left.axes, *right.axes], "attended")
            return result
        if left.from_inputs and right.is_weight:
            weight, summed, free, stacked = right, right_summed, right_free, [*right_batch, *groups]
        elif right.from_inputs and left.is_weight:
            weight, summed, free, stacked = left, left_summed, left_free, left_batch
        else:
            return result
        _mark(weight.long_axes(stacked), "stacked")
        _mark(weight.long_axes(summed), "contracted")
        sources, targets = weight.long_axes(summed), weight.long_axes(free)
        self.projections += [Projection(source, target) for source in sources for target in targets]
        return replace(result, depth=result.depth + 1)

    def _reshape(self, operand: Value, result: Value) -> None:
        for before, after in _regrouped(operand.shape, result.shape):
            operand.axes[before[-1]].join(result.axes[after[-1]])
            # Where the innermost factor is taken apart and put together, the outermost still tells the axis.
            for whole, places, parts, factors in (operand, before, result, after), (result, after, operand, before):
                if len(places) == 1 and len(factors) > 1:
                    axis, key = whole.axes[places[0]], (parts.axes[factors[0]].root, whole.shape[places[0]])
                    self._reshaped.setdefault(key, axis).join(axis)


def _axis_by_axis(name: str, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Elementwise operations, slices, concatenations and all others that keep each axis in its place."""
    if name in ("add", "add_any") and all(operand.from_inputs for operand in operands):
        shallow, deep = sorted(operands, key=lambda operand: operand.depth)
        if shallow.depth < deep.depth:
            _mark([axis for axis in shallow.axes if "contracted" in axis.uses], "residual")
    if name in ("slice", "dynamic_slice") and operands[0].is_weight and len(operands[0].shape) == 3:
        takes_one_matrix = results[0].shape == (1, *operands[0].shape[1:])
        _mark(operands[0].long_axes([0] if takes_one_matrix else []), "stacked")
    for result in results:
        for operand in operands:
            if len(operand.shape) == len(result.shape):
                _join_all([operand], [result])


def _convolution(image: Value, kernel: Value, result: Value, parameters: dict[str, Any]) -> Value:
    numbers = parameters["dimension_numbers"]
    out_channels, in_channels, *window = numbers.rhs_spec
    _join(result, kernel, [(numbers.out_spec[1], out_channels)])
    if kernel.shape[in_channels] == 1:  # Depthwise: each channel stays what it was.
        _join(result, image, [(numbers.out_spec[1], numbers.lhs_spec[1])])
    if kernel.is_weight:
        _mark([kernel.axes[out_channels]], "out_channels")
        _mark([kernel.axes[in_channels]], "in_channels")
        _mark([kernel.axes[place] for place in window], "window")
    return replace(result, depth=result.depth + 1)


def _gather(table: Value, indices: Value, result: Value, parameters: dict[str, Any]) -> Value:
    numbers = parameters["dimension_numbers"]
    kept = _others(table, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    _join(result, table, zip(numbers.offset_dims, kept, strict=True))
    _join(indices, result, enumerate(_others(result, numbers.offset_dims)))
    if not table.is_weight:
        return result
    chosen, rows = table.long_axes(numbers.start_index_map), table.long_axes(kept)
    if len(rows) > 1:  # Whole matrices were chosen, which are still weights.
        _mark(chosen, "stacked")
        return replace(result, from_inputs=False)
    if indices.from_inputs and not indices.from_parameters:
        _mark(chosen, "looked_up")
        _mark(rows, "embedding")
    elif indices.from_inputs:  # The model chose them, as a router does.
        _mark(chosen, "stacked")
    return result


def _scatter(target: Value, updates: Value, result: Value, numbers: Any) -> None:
    _join_all([target], [result])
    kept = _others(target, [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    _join(updates, target, zip(numbers.update_window_dims, kept, strict=True))


def _called_program(parameters: dict[str, Any], operand_count: int) -> Jaxpr | ClosedJaxpr | None:
    """The program of a jit, a remat or a custom derivative."""
    program = parameters.get("jaxpr") or parameters.get("call_jaxpr")
    return program if isinstance(program, Jaxpr | ClosedJaxpr) and len(program.invars) == operand_count else None


def _regrouped(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements. Axes of length 1 are left out."""
    old, new = ([place for place, length in enumerate(shape) if length > 1] for shape in (before, after))
    while old and new and 0 not in before:
        old_run, new_run = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(before[place] for place in old_run) - math.prod(after[place] for place in new_run):
            if gap < 0:
                old_run.append(old.pop(0))
            else:
                new_run.append(new.pop(0))
        yield old_run, new_run


def _join(left: Value, right: Value, pairs: Any) -> None:
    """Join the axes at each pair of places. One of length 1 is broadcast, and so is not the other's."""
    for left_place, right_place in pairs:
        if left.shape[left_place] > 1 and right.shape[right_place] > 1:
            left.axes[left_place].join(right.axes[right_place])


def _join_all(lefts: Sequence[Value], rights: Sequence[Value]) -> None:
    for left, right in zip(lefts, rights, strict=True):
        _join(left, right, ((place, place) for place in range(len(left.shape))))


def _mark(axes: Sequence[Axis], use: Use) -> None:
    for axis in axes:
        axis.uses.add(use)


def _others(value: Value, places: Sequence[int]) -> list[int]:
    return [place for place in range(len(value.shape)) if place not in places]
