"""Following an array's axes through transposes, broadcasts and reshapes, which cost a kernel nothing."""

from dataclasses import dataclass
from typing import Literal

from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.sizes import ONE, Size

VIEWS = ("transpose", "broadcast_in_dim", "reshape", "squeeze")


@dataclass(frozen=True)
class Axis:
    """One of a kernel's axes. `name` is its name in the generated code, which for a batch axis is `b`, `b2` and so on.

    `steps` lead from a batch index to a part of it, as `b // 4` leads from a query head to its key head.
    """

    name: str
    steps: tuple[tuple[Literal["//", "%"], Size], ...] = ()

    @property
    def is_batch(self) -> bool:
        return self.name.startswith("b")


# Blocks are cut along these. `DEPTH` is the axis that a product contracts. `WIDTH` is the free axis of a second
# product, as of attention's values.
ROWS, COLUMNS, DEPTH, WIDTH = map(Axis, ("m", "n", "k", "width"))

# Which kernel axis each of an array's axes is. None is an axis of length 1, or one that is not known yet.
Labels = tuple[Axis | None, ...]


def block_axes(labels: Labels) -> set[Axis]:
    """Return the labels along which blocks are cut, which are all but the batches."""
    return {label for label in labels if label and not label.is_batch}


def batch_axes(labels: Labels) -> list[Axis]:
    return [label for label in labels if label and label.is_batch]


def fitted(labels: Labels, node: Node) -> Labels:
    """Adapt a result's labels to its operand, which may be a scalar or have axes of length 1."""
    return tuple(None if size == ONE else label for label, size in zip(labels, node.shape, strict=False))


def labels_after(view: Node, labels: Labels) -> Labels | None:
    """Return a view's labels from those of its operand, or None if the view merges or splits axes."""
    source = view.inputs[0]
    if view.op == "transpose":
        return tuple(labels[axis] for axis in view.params["permutation"])
    if view.op == "broadcast_in_dim":
        kept = dict(zip(view.params["broadcast_dimensions"], labels, strict=True))
        return tuple(kept.get(axis) for axis in range(len(view.shape)))
    if is_plain_reshape(view) and view.long_sizes == source.long_sizes:
        return _on_long_axes([labels[axis] for axis in source.long_axes], view)
    return None


def labels_before(view: Node, labels: Labels) -> Labels | None:
    """Return the labels of a view's operand from its own, or None if they cannot be followed."""
    source = view.inputs[0]
    if view.op == "transpose":
        return tuple(labels[view.params["permutation"].index(axis)] for axis in range(len(labels)))
    if view.op == "broadcast_in_dim":
        return fitted(tuple(labels[axis] for axis in view.params["broadcast_dimensions"]), source)
    if not is_plain_reshape(view):
        return None
    if view.long_sizes == source.long_sizes:
        return _on_long_axes([labels[axis] for axis in view.long_axes], source)
    return _labels_before_merge(view, labels) if _is_view_of_broadcast(source) else None


def is_plain_reshape(node: Node) -> bool:
    """Whether the node reshapes its operand without transposing it."""
    return node.op == "squeeze" or (node.op == "reshape" and node.params.get("dimensions") is None)


def _on_long_axes(labels: list[Axis | None], node: Node) -> Labels:
    """Give one label to each of a node's long axes, and None to those of length 1."""
    remaining = iter(labels)
    return tuple(None if size == ONE else next(remaining) for size in node.shape)


def _is_view_of_broadcast(node: Node) -> bool:
    while node.op in VIEWS:
        if node.elements > node.inputs[0].elements:
            return True
        node = node.inputs[0]
    return False


def _labels_before_merge(view: Node, labels: Labels) -> Labels | None:
    """Look through the reshape with which `jnp.repeat` merges a broadcast into a batch axis, to save the copies."""
    source = view.inputs[0]
    remaining = source.long_sizes
    found: list[Axis | None] = []
    for axis in view.long_axes:
        label, size = labels[axis], view.shape[axis]
        if remaining[:1] == [size]:
            found.append(label)
            remaining = remaining[1:]
        elif label and label.is_batch and len(remaining) > 1 and Size.product(remaining[:2]) == size:
            inner_size = remaining[1]
            found.append(Axis(label.name, (*label.steps, ("//", inner_size))))
            found.append(Axis(label.name, (*label.steps, ("%", inner_size))))
            remaining = remaining[2:]
        else:
            return None
    return _on_long_axes(found, source)
