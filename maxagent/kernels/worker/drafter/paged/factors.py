"""Following axes through reshapes that merge them, as pages merge into positions and key heads into query heads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, is_elementwise
from maxagent.kernels.worker.drafter.graph import Node, ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term, new_label
from maxagent.kernels.worker.drafter.views import VIEWS, Axis


@dataclass(frozen=True)
class Factor(Axis):
    """A label for an axis that is never split, with its length."""

    size: Size = ONE


Factors = tuple[Factor, ...]
# For each of an array's axes, the factors that it merges, the outermost first. An axis of length 1 has none.
Layout = tuple[Factors, ...]


def new_factors(size: Size) -> Factors:
    """Return the factors of an axis that has nothing to do with any other."""
    return () if size == ONE else (Factor(new_label().name, size=size),)


def flattened(layout: Iterable[Factors]) -> Factors:
    return tuple(factor for factors in layout for factor in factors)


def length_of(factors: Iterable[Factor]) -> Size:
    return Size.product(factor.size for factor in factors)


def as_term(node: Node, layout: Layout) -> Term:
    """Return the array with an axis for each factor."""
    factors = flattened(layout)
    return Term(node.reshaped([factor.size for factor in factors]), factors)


def in_layout(term: Term, layout: Layout) -> Node:
    """Return a term as an array with that layout. It is repeated along the factors that it lacks."""
    spread = term.spread({factor: factor.size for factor in flattened(layout)}).node
    shape = tuple(map(length_of, layout))
    while views.is_plain_reshape(spread):
        spread = spread.inputs[0]
    return spread.reshaped(shape)


def layout_before(view: Node, layout: Layout) -> Layout:
    """Return the layout of a view's operand. Raises `DoesNotFit` if that would split a factor."""
    source = view.inputs[0]
    if view.op == "transpose":
        return tuple(layout[view.params["permutation"].index(axis)] for axis in range(len(layout)))
    if view.op == "broadcast_in_dim":
        return of_operand(tuple(layout[axis] for axis in view.params["broadcast_dimensions"]), source)
    return _regrouped(view, layout, source.shape)


def of_operand(layout: Layout, operand: Node) -> Layout:
    """Adapt a result's layout to its operand, which may be a scalar or have axes of length 1."""
    return tuple(() if size == ONE else factors for factors, size in zip(layout, operand.shape, strict=False))


def layouts_between(start: Node, layout: Layout, end: Node) -> dict[Node, Layout]:
    """Return the layouts of the views, elementwise steps and reductions that lead from `start` to `end`."""
    layouts = {start: layout}
    for node in ancestors([end], steps_back):
        known = [source for source in steps_back(node) if source in layouts]
        if known:
            # A broadcast makes up factors, so the operand that has kept the most of the first ones is followed.
            source = max(known, key=lambda source: len(set(flattened(layouts[source])) & set(flattened(layout))))
            layouts[node] = _layout_after(node, source, layouts[source])
    return layouts


def steps_back(node: Node) -> list[Node]:
    """Return the inputs of a view, an elementwise step or a reduction. Any other node has none."""
    return node.inputs if is_elementwise(node) or node.op in VIEWS or node.op in REDUCTIONS else []


def _layout_after(node: Node, source: Node, layout: Layout) -> Layout:
    if node.op == "transpose":
        return tuple(layout[axis] for axis in node.params["permutation"])
    if node.op in REDUCTIONS:
        return tuple(factors for axis, factors in enumerate(layout) if axis not in node.params["axes"])
    if node.op in ("reshape", "squeeze"):
        return _regrouped(node, layout, node.shape)
    kept = dict(zip(node.params.get("broadcast_dimensions", range(len(source.shape))), layout, strict=True))
    return tuple(kept.get(axis) or new_factors(size) for axis, size in enumerate(node.shape))


def _regrouped(reshape: Node, layout: Layout, shape: Sequence[Size]) -> Layout:
    """Share out the layout's factors, in order, among the axes of the shape on the reshape's other side."""
    if not views.is_plain_reshape(reshape):
        raise DoesNotFit
    remaining, groups = flattened(layout), []
    for size in shape:
        count = next((count for count in range(len(remaining) + 1) if length_of(remaining[:count]) == size), None)
        if count is None:
            raise DoesNotFit
        groups.append(remaining[:count])
        remaining = remaining[count:]
    return tuple(groups)
