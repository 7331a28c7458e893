"""Which values XLA would write to memory, and which operations it would run as one.

A fusion holds at most one product, with the elementwise operations before and after it and the reductions of its
result. The operations after the product are its epilogue. Whatever needs a finished reduction comes in a later fusion.
Elementwise operations are computed again in each fusion that needs them, unless storing them moves fewer bytes or they
end a long chain.
"""

import math
from dataclasses import dataclass, field

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES
from maxagent.judge.worker.tpu.xla_time.graph import REFERENCE_ACCESSES, SLICES, Graph, Node, NodeKind

_LONGEST_RECOMPUTED = 12  # A chain of this many operations takes about as long as writing and reading its result.
_SELECTIONS = SLICES | REFERENCE_ACCESSES | {"gather"}  # They need only a part of their first operand.


@dataclass(eq=False)
class Fusion:
    """Operations that run as one. `computed` and `read` give the share of each array's elements that it needs."""

    number: int  # Its position in the order in which the fusions run.
    written: list[Node] = field(default_factory=list)
    computed: dict[Node, float] = field(default_factory=dict)
    read: dict[Node, float] = field(default_factory=dict)

    @property
    def root(self) -> Node:
        """The value for which the fusion was started."""
        return self.written[0]


def fuse(graph: Graph) -> list[Fusion]:
    """The graph's fusions, in the order in which they run."""
    _unfuse_relayouts(graph)
    stored = {node for node in graph.nodes if _is_always_stored(node)}
    stored.update(graph.outputs)
    for node in graph.nodes:
        if node.kind in (NodeKind.UNFUSED, NodeKind.GIVEN):
            stored.update(node.operands)
    product_of = _assign_to_products(graph)
    _store_epilogue_results(product_of, stored)
    _store_shared_values(graph, product_of, stored)

    fusions = _group_into_fusions(graph, product_of, stored)
    for fusion in fusions:
        _find_needs(fusion, stored)
    return fusions


def last_reads(fusions: list[Fusion]) -> dict[Node, int]:
    """The number of the last fusion that reads each stored value."""
    return {node: fusion.number for fusion in fusions for node in fusion.read}


def _unfuse_relayouts(graph: Graph) -> None:
    """A reshape that changes the tiles is a copy of its own, unless a product can take it in another layout."""
    feeding_products: set[Node] = set()
    for node in reversed(graph.nodes):
        if any(
            user.kind is NodeKind.PRODUCT or (user.kind is NodeKind.ELEMENTWISE and user in feeding_products)
            for user in node.users
        ):
            feeding_products.add(node)
        elif node.name == "reshape" and _changes_tiles(node):
            node.kind = NodeKind.UNFUSED


def _changes_tiles(reshape: Node) -> bool:
    if reshape.lane_axis_size or reshape.registers <= 1:
        return False
    before = reshape.operand_shape(0)
    has_ragged_lanes = any(size % LANES for size in (*before[-1:], *reshape.shape[-1:]))
    has_ragged_rows = math.prod(before[-2:-1]) % SUBLANES != 0
    return has_ragged_lanes or has_ragged_rows


def _is_always_stored(node: Node) -> bool:
    """Whether the value goes to memory whoever uses it."""
    if node.kind in (NodeKind.GIVEN, NodeKind.REDUCTION, NodeKind.UNFUSED):
        return True
    # A product can take neither pieces that are joined nor an axis that is repeated in part.
    is_repeat = node.name == "reshape" and node.operands[0].name == "broadcast_in_dim"
    return is_repeat or node.name in ("concatenate", "stack")


def _assign_to_products(graph: Graph) -> dict[Node, Node]:
    """For each product and each node that can follow one in its fusion, that product. The keys are in order."""
    product_of: dict[Node, Node] = {}
    # For each node, the number of the last operation that it needs and that is not elementwise, or -1.
    last_awaited: dict[Node, int] = {}
    for node in graph.nodes:
        awaited = max((last_awaited[operand] for operand in node.operands), default=-1)
        last_awaited[node] = awaited if node.kind in (NodeKind.ELEMENTWISE, NodeKind.GIVEN) else node.number
        if node.kind is NodeKind.PRODUCT:
            product_of[node] = node
        elif awaited >= 0:
            product = graph.nodes[awaited]
            follows_product = any(product_of.get(operand) is product for operand in node.operands)
            if follows_product and _can_follow(node, product):
                product_of[node] = product
    return product_of


def _can_follow(node: Node, product: Node) -> bool:
    if node.kind is NodeKind.ELEMENTWISE:
        return node.size == product.size
    return node.kind is NodeKind.REDUCTION and not node.name.startswith("reduce_window")


def _store_epilogue_results(product_of: dict[Node, Node], stored: set[Node]) -> None:
    """Add to `stored` what later fusions need of each product, which they cannot compute again."""
    epilogues: dict[Node, list[Node]] = {}
    for node, product in product_of.items():
        if node.kind is not NodeKind.REDUCTION:
            epilogues.setdefault(product, []).append(node)
    for product, epilogue in epilogues.items():
        used_later = [node for node in epilogue if any(product_of.get(user) is not product for user in node.users)]
        if cut := _cheapest_cut(epilogue, used_later, stored):
            stored.add(cut)


def _cheapest_cut(epilogue: list[Node], used_later: list[Node], stored: set[Node]) -> Node | None:
    """The narrowest and latest value through which all paths from the product to `used_later` pass.

    It is None if all of those follow from values that are stored anyway.
    """
    dominators: dict[Node, set[Node]] = {}
    follows_from_stored: set[Node] = set()
    for node in epilogue:
        operands = [operand for operand in node.operands if operand in dominators]
        dominators[node] = {node}
        if operands:
            dominators[node] |= set.intersection(*(dominators[operand] for operand in operands))
        if node in stored or (operands and follows_from_stored.issuperset(operands)):
            follows_from_stored.add(node)
    uncovered = [node for node in used_later if node not in follows_from_stored]
    if not uncovered:
        return None
    cuts = set.intersection(*(dominators[node] for node in uncovered))
    return min(cuts, key=lambda node: (node.bits, -node.number))


def _store_shared_values(graph: Graph, product_of: dict[Node, Node], stored: set[Node]) -> None:
    """Add to `stored` the values that several fusions need, if computing them in each would cost more."""
    chain_lengths: dict[Node, int] = {}  # The longest chain of operations that computing each again would take.
    for node in graph.nodes:
        before = (chain_lengths[operand] for operand in node.operands if operand.size == node.size)
        chain_lengths[node] = 0 if node in stored else 1 + max(before, default=0)

    # The fusions that would compute each node. A fusion's product or stored value stands for it.
    computing_fusions: dict[Node, set[Node]] = {}
    for node in reversed(graph.nodes):
        consumers = set().union(*(computing_fusions[user] for user in node.users))
        is_shared = node not in stored and node not in product_of and len(consumers) > 1
        ends_long_chain = chain_lengths[node] > _LONGEST_RECOMPUTED
        if is_shared and (ends_long_chain or _storing_moves_less(node, len(consumers), stored)):
            stored.add(node)
        if node in stored or node.kind is NodeKind.PRODUCT:
            computing_fusions[node] = {product_of.get(node, node)}
        else:
            computing_fusions[node] = consumers


def _storing_moves_less(node: Node, consumers: int, stored: set[Node]) -> bool:
    """Whether writing it once and reading it in each consumer moves fewer bytes than reading its sources again."""
    source_bytes = sum(
        min(source.nbytes, node.nbytes * source.bits / max(node.bits, 1)) for source in _stored_sources(node, stored)
    )
    return (consumers - 1) * source_bytes > (consumers + 1) * node.nbytes


def _stored_sources(node: Node, stored: set[Node]) -> list[Node]:
    """The stored values from which the node is computed."""
    seen, pending = dict.fromkeys(node.operands), list(node.operands)
    while pending:
        current = pending.pop()
        if current not in stored:
            pending += [operand for operand in current.operands if operand not in seen]
            seen.update(dict.fromkeys(current.operands))
    return [source for source in seen if source in stored]


def _group_into_fusions(graph: Graph, product_of: dict[Node, Node], stored: set[Node]) -> list[Fusion]:
    """Give each stored value to the fusion that writes it: its product's, a sibling's, or a new one."""
    fusions: list[Fusion] = []
    writers: dict[Node, Fusion] = {}  # The fusion of each stored value, and of each product.
    last_passes: dict[Node, Fusion] = {}  # The last fusion that passes over each stored value.
    for node in graph.nodes:
        if node not in stored:
            continue
        if node.kind is NodeKind.GIVEN:
            if node.operands:  # It is a further result of its operand's operation.
                writers[node] = writers[node.operands[0]]
            continue

        product = product_of.get(node)
        fusion = writers.get(product) if product else _sibling_fusion(node, stored, writers, last_passes)
        if fusion is None:
            fusion = Fusion(len(fusions))
            fusions.append(fusion)
        fusion.written.append(node)
        writers[node] = fusion
        if product:
            writers[product] = last_passes[node] = fusion
        elif node.kind is not NodeKind.UNFUSED:
            last_passes.update(dict.fromkeys([node, *_stored_sources(node, stored)], fusion))
    return fusions


def _sibling_fusion(
    node: Node, stored: set[Node], writers: dict[Node, Fusion], last_passes: dict[Node, Fusion]
) -> Fusion | None:
    """An earlier fusion that passes over the node's largest source, and can compute the node on its way."""
    sources = _stored_sources(node, stored)
    if node.kind is NodeKind.UNFUSED or not sources:
        return None
    largest = max(sources, key=lambda source: source.size)
    visited_elements = node.operands[0].size if node.kind is NodeKind.REDUCTION else node.size
    fusion = last_passes.get(largest)
    if fusion is None or largest.size != visited_elements:
        return None
    for source in sources:
        writer = writers.get(source)
        is_written_later = writer is not None and writer.number > fusion.number
        is_unfinished_reduction = writer is fusion and source.kind is NodeKind.REDUCTION
        if is_written_later or is_unfinished_reduction:
            return None
    return fusion


def _find_needs(fusion: Fusion, stored: set[Node]) -> None:
    """Fill in what the fusion computes and reads, by going back from what it writes."""
    written = set(fusion.written)

    def is_read(node: Node) -> bool:
        return node in stored and node not in written

    shares, pending = dict.fromkeys(written, 1.0), list(written)
    while pending:
        node = pending.pop()
        if not is_read(node):
            new_operands = [operand for operand in dict.fromkeys(node.operands) if operand not in shares]
            shares.update(dict.fromkeys(new_operands, 0.0))
            pending += new_operands

    # Users come before their operands here, so each share is complete when it is passed on.
    for node in sorted(shares, key=lambda node: -node.number):
        if is_read(node):
            fusion.read[node] = shares[node]
            continue
        fusion.computed[node] = shares[node]
        for operand in dict.fromkeys(node.operands):
            is_selected_from = node.name in _SELECTIONS and operand is node.operands[0]
            share = shares[node] * node.size / max(operand.size, 1) if is_selected_from else shares[node]
            shares[operand] = min(1.0, shares[operand] + share)
