"""Attention whose mask is an input. Such a mask is usually causal, with padding or packing on top.

A draft tests that as it runs. If it holds, a second kernel skips all that lies above the diagonal.
"""

import numpy as np

from maxagent.kernels.worker.drafter.graph import CannotDraft, Graph, Node

_SHORTEST_LENGTH = 256  # Fewer rows make one block, of which nothing can be skipped.

CHOICE = """\
def workload({arguments}):
    looks_ahead = ({mask} & ~jnp.tri({mask}.shape[-1], dtype=bool)).any()
    return lax.cond(looks_ahead, with_any_mask, with_causal_mask, {arrays})"""


def make_mask_causal(graph: Graph) -> int:
    """Also hide all above the diagonal in the graph's one square mask. Return that input's place."""
    masks = [node for node in graph.inputs if node.dtype.kind == "b" and _is_large_square(node)]
    if len(masks) != 1:
        raise CannotDraft("it takes no square mask")
    (mask,) = masks
    rank = len(mask.shape)
    rows, columns = (Node("iota", [], mask.shape, np.dtype(np.int32), {"dimension": rank + axis}) for axis in (-2, -1))
    is_earlier = Node("le", [columns, rows], mask.shape, mask.dtype)
    graph.replace({mask: Node("and", [mask, is_earlier], mask.shape, mask.dtype)})
    return graph.inputs.index(mask)


def _is_large_square(node: Node) -> bool:
    return len(node.shape) > 1 and node.shape[-2] == node.shape[-1] and node.shape[-1].full >= _SHORTEST_LENGTH
