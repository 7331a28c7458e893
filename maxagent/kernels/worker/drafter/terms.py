"""Arrays whose axes have labels, as in `einsum`, so that a rewrite can combine them without minding their layout."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import operand_labels
from maxagent.kernels.worker.drafter.graph import Node, free_axes
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.views import Axis, Labels

_LABEL_NUMBERS = itertools.count()


def new_label() -> Axis:
    return Axis(f"axis {next(_LABEL_NUMBERS)}")


@dataclass(frozen=True)
class Term:
    """A node, with a label for each of its long axes. It is the same all along any axis that it lacks."""

    node: Node
    labels: Labels

    @classmethod
    def of(cls, node: Node) -> "Term":
        """Give a node labels that no other term has."""
        return cls(node, tuple(None if size == ONE else new_label() for size in node.shape))

    @classmethod
    def number(cls, value: Size | float, dtype: Any) -> "Term":
        size = value if isinstance(value, Size) else Size((value,))
        return cls(Node("literal", [], (), np.dtype(dtype), {"value": size}), ())

    @classmethod
    def positions(cls, label: Axis, size: Size) -> "Term":
        node = Node("iota", [], (size,), np.dtype(np.int32), {"dimension": 0})
        return cls(node, views.fitted((label,), node))

    @property
    def sizes(self) -> dict[Axis, Size]:
        """The length of each labelled axis, in the node's order."""
        return {label: size for label, size in zip(self.labels, self.node.shape, strict=True) if label}

    @property
    def is_zero(self) -> bool:
        source = self.without_views().node
        return source.op == "literal" and source.params["value"] == Size((0,))

    def place_of(self, label: Axis) -> tuple[Size, Size]:
        """Return an axis's length and its stride, which a reshape that does not regroup it keeps."""
        axis = self.labels.index(label)
        return self.node.shape[axis], Size.product(self.node.shape[axis + 1 :])

    def axis_at(self, place: tuple[Size, Size]) -> Axis | None:
        return next((label for label in self.sizes if self.place_of(label) == place), None)

    def converted(self, dtype: Any) -> "Term":
        if self.node.op == "literal":
            return Term.number(self.node.params["value"], dtype)
        return Term(self.node.converted(dtype), self.labels)

    def without_views(self) -> "Term":
        """Return the array that this one is a transpose or a broadcast of."""
        term = self
        while term.node.op in views.VIEWS and (labels := views.labels_before(term.node, term.labels)) is not None:
            term = Term(term.node.inputs[0], labels)
        return term

    def operands(self) -> list["Term"]:
        """Return the operands of an elementwise operation."""
        return [Term(source, views.fitted(self.labels, source)).without_views() for source in self.node.inputs]

    def factors(self, depth: Axis) -> list["Term"]:
        """Return the operands of a product, with `depth` as the label of the axis that it contracts."""
        return list(map(Term, self.node.inputs, operand_labels(self.node, self.labels, depth)))

    def before_reduction(self) -> "Term":
        """Return the operand of a reduction, with new labels on the axes that are reduced."""
        source, kept = self.node.inputs[0], iter(self.labels)
        labels = (new_label() if axis in self.node.params["axes"] else next(kept) for axis in range(len(source.shape)))
        return Term(source, views.fitted(tuple(labels), source))

    def arranged(self, labels: Labels, shape: Sequence[Size]) -> Node:
        """Return it as an array of that shape, whose axes have those labels."""
        if labels == self.labels and tuple(shape) == self.node.shape:
            return self.node
        stored = list(self.sizes)
        kept_axes = tuple(axis for axis, label in enumerate(labels) if label in stored)
        node = self.node.reshaped(list(self.sizes.values()))
        node = node.transposed([stored.index(label) for label in labels if label in stored])
        if node.op != "literal" and len(kept_axes) == sum(size != ONE for size in shape):
            return node.reshaped(shape)
        return Node("broadcast_in_dim", [node], tuple(shape), node.dtype, {"broadcast_dimensions": kept_axes})

    def spread(self, sizes: Mapping[Axis, Size]) -> "Term":
        """Return it with exactly these axes, in this order."""
        return Term(self.arranged(tuple(sizes), list(sizes.values())), tuple(sizes))


def combine(op: str, *operands: Term, dtype: Any = None) -> Term:
    """Apply an elementwise operation. Its result has the first operand's dtype, unless another is given."""
    sizes: dict[Axis, Size] = {}
    for operand in sorted(operands, key=lambda operand: -operand.node.elements):  # The largest keeps its layout.
        sizes |= operand.sizes
    inputs = [operand.node if operand.node.op == "literal" else operand.spread(sizes).node for operand in operands]
    return Term(Node(op, inputs, tuple(sizes.values()), np.dtype(dtype or inputs[0].dtype)), tuple(sizes))


def multiply(left: Term, right: Term, depth: Axis, precision: Any) -> Term:
    """Return the float32 product that contracts `depth`. Other labels that both factors have are batches."""
    left, right = left.spread(left.sizes), right.spread(right.sizes)
    batches = [label for label in left.sizes if label in right.sizes and label != depth]
    contracted = (left.labels.index(depth),), (right.labels.index(depth),)
    batch_axes = tuple(map(left.labels.index, batches)), tuple(map(right.labels.index, batches))
    float32 = np.dtype(np.float32)
    params = {"dimension_numbers": (contracted, batch_axes), "precision": precision, "preferred_element_type": float32}
    product = Node("dot_general", [left.node, right.node], (), float32, params)

    sizes = {label: left.sizes[label] for label in batches}
    for side, factor in enumerate((left, right)):
        sizes |= dict(list(factor.sizes.items())[axis] for axis in free_axes(product, side))
    product.shape = tuple(sizes.values())
    return Term(product, tuple(sizes))
