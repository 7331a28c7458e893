"""Reading a gather or a scatter that chooses along one axis, and only counts along the others.

`take_along_axis` and `put_along_axis` are such, and so is `array[arange(rows)[:, None], choices]`.
"""

from dataclasses import dataclass

from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term


@dataclass(frozen=True)
class Indexing:
    """How an array is indexed. `choices` are the indices along its `chosen_axis`."""

    chosen_axis: int
    choices: Node  # It has the shape of all the indices, but for a last axis of length 1.
    counted: dict[int, int]  # For each axis of the array that is only counted along, the axis of `choices` that counts.

    @property
    def choices_per_line(self) -> Size:
        free = [size for axis, size in enumerate(self.choices.shape) if axis not in self.counted.values()]
        return Size.product(free)


def read_indexing(node: Node) -> Indexing | None:
    """Read a gather or a scatter, whose windows must be one element long on every axis that it indexes."""
    array, indices = node.inputs[:2]
    numbers = node.params["dimension_numbers"]
    if node.op == "gather":
        indexed, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
        batches = numbers.start_indices_batching_dims
    else:
        indexed, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        batches = numbers.scatter_indices_batching_dims
    is_joined = indices.op == "concatenate" and indices.params["dimension"] == len(indices.shape) - 1
    components = indices.inputs if is_joined else [indices]
    if len(components) != len(indexed) or not set(indexed) <= set(dropped) or indices.dtype != "int32":
        return None

    counted = dict(zip(numbers.operand_batching_dims, batches, strict=True))
    chosen = {}
    for axis, component in zip(indexed, components, strict=True):
        counter = _counting_axis(component)
        if counter is not None and component.shape[counter] == array.shape[axis] and counter not in counted.values():
            counted[axis] = counter
        elif array.shape[axis] != ONE or not _is_zero(component):
            chosen[axis] = component
    if len(chosen) != 1:
        return None
    ((chosen_axis, choices),) = chosen.items()
    return Indexing(chosen_axis, choices, counted)


def _counting_axis(component: Node) -> int | None:
    """Return the axis along which the indices are 0, 1, 2 and so on, if they are."""
    whole = Term.of(component)
    source = _without_wrapping(whole)
    label = source.labels[source.node.params["dimension"]] if source.node.op == "iota" else None
    return whole.labels.index(label) if label else None


def _is_zero(component: Node) -> bool:
    """Whether the indices count along an axis of length 1."""
    node = _without_wrapping(Term.of(component)).node
    return node.op == "iota" and node.shape[node.params["dimension"]] == ONE


def _without_wrapping(term: Term) -> Term:
    """Look through `where(index < 0, index + length, index)`, which changes no index that counts."""
    term = term.without_views()
    if term.node.op == "select_n" and term.node.inputs[0].op == "lt":
        index, bound = term.node.inputs[0].inputs
        if index is term.node.inputs[1] and bound.op == "literal" and bound.params["value"] == Size((0,)):
            return term.operands()[1]
    return term
