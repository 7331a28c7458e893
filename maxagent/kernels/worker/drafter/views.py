"""Following an array's axes through transposes, broadcasts and reshapes, which cost a kernel nothing."""

from dataclasses import dataclass

from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.sizes import ONE, Size

VIEWS = ("transpose", "broadcast_in_dim", "reshape", "squeeze")


@dataclass(frozen=True)
class Axis:
    """One of a kernel's axes. `steps` lead from a batch index to a part of it, as from a query head to its key head."""

    name: str
    steps: tuple[tuple[str, Size], ...] = ()

    @property
    def is_batch(self) -> bool:
        return self.name.startswith("b")


# Blocks are cut along these. `WIDTH` is the free axis of a second product, as of attention's values.
ROWS, COLUMNS, DEPTH, WIDTH = map(Axis, ("m", "n", "k", "width"))

# Which kernel axis each of an array's axes is. None is an axis of length 1, or one that is not known yet.
Labels = tuple[Axis | None, ...]


def fitted(labels: Labels, node: Node) -> Labels:
    """For an operand of an elementwise operation, which may be a scalar or have axes of length 1."""
    return tuple(None if size == ONE else label for label, size in zip(labels, node.shape, strict=False))


def _long(node: Node) -> list[Size]:
    return [size for size in node.shape if size != ONE]


def _moved(labels: Labels, old: Node, new: Node) -> Labels:
    """Across a reshape that only adds or drops axes of length 1."""
    remaining = (label for label, size in zip(labels, old.shape, strict=True) if size != ONE)
    return tuple(None if size == ONE else next(remaining) for size in new.shape)


def _is_reshape(view: Node) -> bool:
    return view.op == "squeeze" or (view.op == "reshape" and view.params.get("dimensions") is None)


def labels_after(view: Node, labels: Labels) -> Labels | None:
    """`labels` are those of its operand."""
    if view.op == "transpose":
        return tuple(labels[axis] for axis in view.params["permutation"])
    if view.op == "broadcast_in_dim":
        kept = dict(zip(view.params["broadcast_dimensions"], labels, strict=True))
        return tuple(kept.get(axis) for axis in range(len(view.shape)))
    if _is_reshape(view) and _long(view) == _long(view.inputs[0]):
        return _moved(labels, view.inputs[0], view)
    return None


def labels_before(view: Node, labels: Labels) -> Labels | None:
    """Those of its operand."""
    source = view.inputs[0]
    if view.op == "transpose":
        return tuple(labels[view.params["permutation"].index(axis)] for axis in range(len(labels)))
    if view.op == "broadcast_in_dim":
        return fitted(tuple(labels[axis] for axis in view.params["broadcast_dimensions"]), source)
    if not _is_reshape(view):
        return None
    if _long(view) == _long(source):
        return _moved(labels, view, source)
    return _unmerged(view, labels) if _repeats(source) else None


def _repeats(node: Node) -> bool:
    while node.op in VIEWS:
        if node.elements > node.inputs[0].elements:
            return True
        node = node.inputs[0]
    return False


def _unmerged(view: Node, labels: Labels) -> Labels | None:
    """`jnp.repeat` merges a broadcast axis into a batch axis. Looking through it saves the copies."""
    remaining, found = _long(view.inputs[0]), []
    for label, size in zip(labels, view.shape, strict=True):
        if size == ONE:
            continue
        if remaining[:1] == [size]:
            found.append(label)
            del remaining[0]
        elif label and label.is_batch and len(remaining) > 1 and Size.product(remaining[:2]) == size:
            found += [Axis(label.name, (*label.steps, (sign, remaining[1]))) for sign in ("//", "%")]
            del remaining[:2]
        else:
            return None
    parts = iter(found)
    return tuple(None if size == ONE else next(parts) for size in view.inputs[0].shape)
