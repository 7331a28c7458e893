"""Paged attentions as calls of a kernel. Those that a loop over sequences has unrolled become one call again."""

import collections
from collections.abc import Sequence

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.paged.factors import Factors, Layout, as_term, in_layout, length_of
from maxagent.kernels.worker.drafter.paged.reading import PagedAttention, find_paged_attentions
from maxagent.kernels.worker.drafter.paged.writer import write_paged_attention
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.tiles import Tile
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS

_MAX_TABLE_ENTRIES = 2**17  # They take half of SMEM.


class PagedKernel(BaseKernel):
    """One call for attentions that differ only in their data, whose sequences it takes one after another."""

    kind = "paged_attention"

    def __init__(self, attentions: Sequence[PagedAttention]) -> None:
        first = attentions[0]
        self._attentions = attentions
        self._caches = list(dict.fromkeys([first.keys.cache, first.values.cache]))
        stacked = [_stacked(arrays) for arrays in zip(*map(_operands, attentions), strict=True)]
        caches = [cache.as_passed() for cache in self._caches]
        self.call = Node("kernel", [*caches, *stacked], params={"results": 1})

    def replacements(self) -> dict[Node, Node]:
        """Return, for each attention's result, its part of the kernel's."""
        first, count = self._attentions[0], len(self._attentions)
        shape = tuple(map(length_of, _block_layout(first, first.width)))
        sequences, *others = shape
        whole = Node("result", [self.call], (_times(count, sequences), *others), first.result.dtype, {"index": 0})
        replacements = {}
        for number, attention in enumerate(self._attentions):
            bounds = {
                "start_indices": (_times(number, sequences), 0, 0, 0),
                "limit_indices": (_times(number + 1, sequences), *others),
            }
            part = Node("slice", [whole], shape, whole.dtype, bounds) if count > 1 else whole
            term = as_term(part, _block_layout(attention, attention.width))
            replacements[attention.result] = in_layout(term, attention.result_layout)
        return replacements

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        first = self._attentions[0]
        paging = first.paging
        roles = {"heads": paging.heads, "m": first.rows, "n": (paging.slot, paging.position), "width": first.width}
        sizes = {role: length_of(factors).full for role, factors in roles.items()}
        return blocks.for_paged_attention(sizes, sum(cache.bytes_per_position for cache in self._caches), vmem_mib)

    def write(self, name: str, knob_prefix: str) -> str:
        return write_paged_attention(self._attentions[0], name, knob_prefix)


def fuse_paged(graph: Graph) -> list[PagedKernel]:
    """Put kernels into `graph` for its paged attentions."""
    kernels = []
    while attentions := _next_alike(graph):
        kernels.append(PagedKernel(attentions))
        graph.replace(kernels[-1].replacements())
    return kernels


def _next_alike(graph: Graph) -> list[PagedAttention]:
    """Return attentions that can share a call. None of them needs another's result."""
    attentions = [found for found in find_paged_attentions(graph) if _table_entries(found) <= _MAX_TABLE_ENTRIES]
    if not attentions:
        return []
    results = {attention.result for attention in attentions}
    waits: dict[Node, bool] = collections.defaultdict(bool)
    for node in graph.nodes():
        waits[node] = any(waits[source] or source in results for source in node.inputs)
    form = _form(attentions[0])
    alike = [attention for attention in attentions if not waits[attention.result] and _form(attention) == form]
    return alike[: _MAX_TABLE_ENTRIES // _table_entries(attentions[0])]


def _table_entries(attention: PagedAttention) -> int:
    return int(length_of([*attention.paging.sequences, attention.paging.slot]).full)


def _form(attention: PagedAttention) -> object:
    """Return all that a kernel depends on, apart from its operands' values."""
    arrays = [(operand.shape, operand.dtype) for operand in _operands(attention)]
    return attention.keys, attention.values, arrays, write_paged_attention(attention, "", "")


def _operands(attention: PagedAttention) -> list[Node]:
    """Return the table, the queries, and the vectors from which masks and biases are computed."""
    paging = attention.paging
    table = in_layout(paging.table, (paging.sequences, (paging.slot,)))
    queries = in_layout(attention.queries, _block_layout(attention, attention.depth))
    return [table, queries, *(in_layout(load.detail, _vector_layout(attention, load)) for load in attention.loads)]


def _block_layout(attention: PagedAttention, features: Factors) -> Layout:
    """Return the layout of the queries or the output. Rows that share their masks and biases lie together."""
    told_apart = _rows_told_apart(attention)
    rows = (*told_apart, *(factor for factor in attention.rows if factor not in told_apart))
    return attention.paging.sequences, attention.paging.heads, rows, features


def _vector_layout(attention: PagedAttention, load: Tile) -> Layout:
    paging = attention.paging
    heads = tuple(factor for factor in paging.heads if factor in load.detail.labels)
    rows = _rows_told_apart(attention) if ROWS in load.axes else ()
    columns = (paging.slot, paging.position) if COLUMNS in load.axes else ()
    return paging.sequences, heads, rows, columns


def _rows_told_apart(attention: PagedAttention) -> Factors:
    """Return the rows' factors along which any vector varies. The longest comes first, since masks follow positions."""
    labels = {label for load in attention.loads for label in load.detail.labels}
    varied = [factor for factor in attention.rows if factor in labels]
    return tuple(sorted(varied, key=lambda factor: -factor.size.full))


def _stacked(arrays: Sequence[Node]) -> Node:
    first = arrays[0]
    if len(arrays) == 1:
        return first
    shape = _times(len(arrays), first.shape[0]), *first.shape[1:]
    return Node("concatenate", list(arrays), shape, first.dtype, {"dimension": 0})


def _times(count: int, size: Size) -> Size:
    return Size.product([Size((count,)), size])
