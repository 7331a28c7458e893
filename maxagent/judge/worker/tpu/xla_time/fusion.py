"""Which values XLA would write to memory, and which operations it would run as one.

A fusion holds at most one product, with the elementwise operations before and after it and the reductions of its
result. Whatever needs a finished reduction comes in a later fusion. Elementwise operations are computed again in each
fusion that needs them, unless storing them moves fewer bytes or they end a long chain.
"""

import math
from dataclasses import dataclass, field

from maxagent.judge.worker.tpu.units import LANES, SUBLANES
from maxagent.judge.worker.tpu.xla_time.graph import REFERENCE_ACCESSES, SLICES, Graph, Kind, Node, shapes_of

_LONGEST_REPEATED = 12  # A chain of this many operations takes about as long as writing and reading its result.


@dataclass(eq=False)
class Fusion:
    """`computed` and `read` give the share of each array's elements that it needs."""

    number: int
    written: list[Node] = field(default_factory=list)
    computed: dict[Node, float] = field(default_factory=dict)
    read: dict[Node, float] = field(default_factory=dict)


def fuse(graph: Graph) -> list[Fusion]:
    """In the order in which they run."""
    _unfuse_relayouts(graph)
    stored = set(filter(_is_stored, graph.nodes))
    stored.update(graph.outputs, *(node.operands for node in graph.nodes if node.kind in (Kind.UNFUSED, Kind.GIVEN)))
    products = _place_epilogues(graph, stored)
    _store_shared(graph, stored, products)

    fusions: list[Fusion] = []
    writers: dict[Node, Fusion] = {}  # Of each stored value, and of each product.
    last_users: dict[Node, Fusion] = {}
    for node in graph.nodes:
        if node not in stored:
            continue
        if node.kind is Kind.GIVEN:
            writers.update((node, writers[source]) for source in node.operands)
            continue
        fusion = writers.get(products[node]) if node in products else _sibling(node, stored, writers, last_users)
        if fusion is None:
            fusions.append(fusion := Fusion(len(fusions)))
        fusion.written.append(node)
        writers[node] = writers[products.get(node, node)] = fusion
        if node.kind is not Kind.UNFUSED:
            last_users.update(dict.fromkeys([node] if node in products else [node, *_sources(node, stored)], fusion))
    for fusion in fusions:
        _find_needs(fusion, stored)
    return fusions


def last_reads(fusions: list[Fusion]) -> dict[Node, int]:
    """The number of the last fusion that reads each stored value."""
    return {node: fusion.number for fusion in fusions for node in fusion.read}


def _unfuse_relayouts(graph: Graph) -> None:
    """A reshape of the lanes is a copy of its own, unless a product can take its operand in another layout."""
    feeds_products: dict[Node, bool] = {}
    for node in reversed(graph.nodes):
        feeds_products[node] = any(
            user.kind is Kind.PRODUCT or (user.kind is Kind.ELEMENTWISE and feeds_products[user]) for user in node.users
        )
        if node.name == "reshape" and not feeds_products[node] and not node.lanes and node.registers > 1:
            before = shapes_of(node.equation.invars)[0]
            if any(size % LANES for size in (*before[-1:], *node.shape[-1:])) or math.prod(before[-2:-1]) % SUBLANES:
                node.kind = Kind.UNFUSED


def _is_stored(node: Node) -> bool:
    """Whoever uses it. A product can take neither pieces that are joined nor an axis that is repeated in part."""
    is_repeat = node.name == "reshape" and node.operands[0].name == "broadcast_in_dim"
    return node.kind in (Kind.GIVEN, Kind.REDUCTION, Kind.UNFUSED) or node.name in ("concatenate", "stack") or is_repeat


def _place_epilogues(graph: Graph, stored: set[Node]) -> dict[Node, Node]:
    """The product in whose fusion each node is first computed. What later fusions need of it is added to `stored`."""
    products: dict[Node, Node] = {}
    awaited: dict[Node, int] = {}  # The last operation that is not elementwise, of those that a node needs.
    epilogues: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        last = max((awaited[operand] for operand in node.operands), default=-1)
        awaited[node] = last if node.kind in (Kind.ELEMENTWISE, Kind.GIVEN) else node.number
        if node.kind is Kind.PRODUCT:
            products[node], epilogues[node] = node, [node]
        elif last >= 0 and any(products.get(operand) is graph.nodes[last] for operand in node.operands):
            product = graph.nodes[last]
            if node.kind is Kind.ELEMENTWISE and node.size == product.size:
                epilogues[product].append(node)
                products[node] = product
            elif node.kind is Kind.REDUCTION and not node.name.startswith("reduce_window"):
                products[node] = product
    for product, epilogue in epilogues.items():
        leaving = [node for node in epilogue if any(products.get(user) is not product for user in node.users)]
        stored.update(_cheapest_cut(epilogue, leaving, stored))
    return products


def _cheapest_cut(epilogue: list[Node], leaving: list[Node], stored: set[Node]) -> list[Node]:
    """The narrowest and latest value from which all that `leaving` needs of the product follows."""
    dominators: dict[Node, set[Node]] = {}
    is_covered: dict[Node, bool] = {}  # It follows from values that are stored anyway.
    for node in epilogue:
        inside = [operand for operand in node.operands if operand in dominators]
        dominators[node] = {node} | (
            set.intersection(*(dominators[operand] for operand in inside)) if inside else set()
        )
        is_covered[node] = node in stored or (bool(inside) and all(is_covered[operand] for operand in inside))
    if not (needed := [dominators[node] for node in leaving if not is_covered[node]]):
        return []
    return [min(set.intersection(*needed), key=lambda node: (node.bits, -node.number))]


def _store_shared(graph: Graph, stored: set[Node], products: dict[Node, Node]) -> None:
    depths: dict[Node, int] = {}  # The longest chain of operations that computing it again would take.
    for node in graph.nodes:
        before = (depths[operand] for operand in node.operands if operand.size == node.size)
        depths[node] = 0 if node in stored else 1 + max(before, default=0)
    consumers: dict[Node, set[Node]] = {}
    for node in reversed(graph.nodes):
        found = set().union(*(consumers[user] for user in node.users))
        is_shared = node not in stored and node not in products and len(found) > 1
        if is_shared and (depths[node] > _LONGEST_REPEATED or _is_cheaper_stored(node, len(found), stored)):
            stored.add(node)
        consumers[node] = {products.get(node, node)} if node in stored or node.kind is Kind.PRODUCT else found


def _is_cheaper_stored(node: Node, consumers: int, stored: set[Node]) -> bool:
    reread = sum(min(source.nbytes, node.nbytes * source.bits / max(node.bits, 1)) for source in _sources(node, stored))
    return (consumers - 1) * reread > (consumers + 1) * node.nbytes


def _sources(node: Node, stored: set[Node]) -> list[Node]:
    """The stored values from which it is computed."""
    seen, pending = dict.fromkeys(node.operands), list(node.operands)
    while pending:
        if (current := pending.pop()) not in stored:
            pending += [operand for operand in current.operands if operand not in seen]
            seen.update(dict.fromkeys(current.operands))
    return [source for source in seen if source in stored]


def _sibling(
    node: Node, stored: set[Node], writers: dict[Node, Fusion], last_users: dict[Node, Fusion]
) -> Fusion | None:
    """An earlier fusion that passes over the node's largest source, and can compute the node on its way."""
    sources = _sources(node, stored)
    if node.kind is Kind.UNFUSED or not sources:
        return None
    largest = max(sources, key=lambda source: source.size)
    fusion = last_users.get(largest)
    if fusion is None or largest.size != (node.operands[0] if node.kind is Kind.REDUCTION else node).size:
        return None
    for source in sources:
        writer = writers.get(source)
        if writer and (writer.number > fusion.number or (writer is fusion and source.kind is Kind.REDUCTION)):
            return None
    return fusion


def _find_needs(fusion: Fusion, stored: set[Node]) -> None:
    written = set(fusion.written)
    pending, shares = list(written), dict.fromkeys(written, 1.0)
    while pending:
        if (node := pending.pop()) in written or node not in stored:
            pending += [operand for operand in dict.fromkeys(node.operands) if operand not in shares]
            shares.update((operand, shares.get(operand, 0.0)) for operand in node.operands)
    for node in sorted(shares, key=lambda node: -node.number):
        if node in stored and node not in written:
            fusion.read[node] = shares[node]
            continue
        fusion.computed[node] = shares[node]
        for operand in dict.fromkeys(node.operands):
            is_selected = node.name in (*SLICES, *REFERENCE_ACCESSES, "gather") and operand is node.operands[0]
            share = shares[node] * node.size / max(operand.size, 1) if is_selected else shares[node]
            shares[operand] = min(1.0, shares[operand] + share)
