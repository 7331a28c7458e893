"""Telling, for each axis of each array in a loop's body, which axis of the state it is."""

from collections.abc import Mapping, Sequence

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, is_elementwise, kind_of, operand_labels
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.terms import Term, new_label
from maxagent.kernels.worker.drafter.tiles import ValueKind
from maxagent.kernels.worker.drafter.views import VIEWS, Axis, Labels

TIME = Axis("time")


def source_labels(node: Node, labels: Labels) -> list[Labels]:
    """Label a node's inputs from its own labels. An axis that it reduces gets a new one. Raises `DoesNotFit`."""
    if node.op in VIEWS and (before := views.labels_before(node, labels)) is not None:
        return [before]
    if is_elementwise(node):
        return [views.fitted(labels, source) for source in node.inputs]
    if not is_float_reduction_or_product(node):
        raise DoesNotFit
    if node.op == "dot_general":
        return operand_labels(node, labels, new_label())
    source, kept = node.inputs[0], iter(labels)
    spread = tuple(new_label() if axis in node.params["axes"] else next(kept) for axis in range(len(source.shape)))
    return [views.fitted(spread, source)]


def is_float_reduction_or_product(node: Node) -> bool:
    is_known = node.op in REDUCTIONS or node.op == "dot_general"
    return is_known and all(kind_of(array) is ValueKind.FLOAT for array in (node, *node.inputs))


def label_body(nodes: Sequence[Node], updates: Mapping[Node, Node]) -> dict[Node, Labels]:
    """Label the nodes of a body, in which `updates` has each state's next value.

    Raises `DoesNotFit` unless one state has all the axes, and no array has one twice. That rules out a product with a
    matrix of weights, which needs the matrix units.
    """
    own = {node: Term.of(node).labels for node in nodes}
    merged_into: dict[Axis, Axis] = {}

    def root(label: Axis) -> Axis:
        while label in merged_into:
            label = merged_into[label]
        return label

    def unify(left: Labels, right: Labels) -> None:
        for first, second in zip(left, right, strict=True):
            if first and second and root(first) != root(second):
                merged_into[root(first)] = root(second)

    for node in nodes:
        if node.inputs:
            for source, labels in zip(node.inputs, source_labels(node, own[node]), strict=True):
                unify(labels, own[source])
    for state, update in updates.items():
        unify(own[state], own[update])

    widest = max(updates, key=lambda state: len(state.long_axes))
    names = {root(label): Axis(f"axis_{axis}") for axis, label in enumerate(own[widest]) if label}
    for labels in own.values():
        roots = [root(label) for label in labels if label]
        if len(set(roots)) < len(roots) or not names.keys() >= set(roots):
            raise DoesNotFit
    return {node: tuple(names[root(label)] if label else None for label in labels) for node, labels in own.items()}
