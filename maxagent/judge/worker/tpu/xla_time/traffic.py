"""The bytes that XLA's fusions move and hold, and the copies that XLA adds to keep a program's meaning."""

import numpy as np

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.xla_time.fusion import Fusion, last_reads
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Node, NodeKind
from maxagent.judge.worker.tpu.xla_time.layouts import Copy


def bytes_by_array(fusion: Fusion) -> tuple[dict[Node, float], dict[Node, float]]:
    """The bytes that the fusion reads of each array, and those that it writes."""
    read = {node: share * node.nbytes for node, share in fusion.read.items()}
    further_results = [user for node in fusion.written for user in node.users if user.kind is NodeKind.GIVEN]
    written = {node: node.nbytes for node in (*fusion.written, *further_results)}

    # An update in place touches only the part that it changes.
    root = fusion.root
    if root.name == "dynamic_update_slice":
        written[root] = min(root.nbytes, root.operands[1].nbytes)
        read[root.operands[0]] = 0
    elif root.name.startswith("scatter"):
        written[root] = min(root.nbytes, root.operands[2].nbytes)
        read[root.operands[0]] = written[root]
    elif root.name == "swap" and not root.users:
        read[root.operands[0]] = 0
    return read, written


def copies_before_overwriting(graph: Graph, loop_state: set[Node]) -> list[Copy]:
    """An array that is changed in place is copied first if it is the caller's, or is needed afterwards.

    `loop_state` is what a loop carries, which its body may overwrite.
    """
    preserved = {*graph.inputs, *graph.outputs} - loop_state
    copies = []
    for node in graph.nodes:
        for array in _overwritten_by(node):
            if array in preserved or array.users[-1] is not node:
                copies.append(Copy(node, 2 * array.nbytes))
    return copies


def _overwritten_by(node: Node) -> list[Node]:
    if node.name == "dynamic_update_slice" or node.name.startswith("scatter"):
        return node.operands[:1]
    if node.equation is None:
        return []
    params = node.equation.params
    # A kernel's aliases do not count the operands that give the size of its grid.
    first_input = getattr(params.get("grid_mapping"), "num_dynamic_grid_bounds", 0)
    return [node.operands[first_input + position] for position in dict(params.get("input_output_aliases", ()))]


def mask_conversions(graph: Graph) -> list[Copy]:
    """A kernel takes and gives booleans as words, so XLA converts them. That moves a byte and a word for each."""
    return [
        Copy(kernel, 5 * jaxprs.element_count(array))
        for kernel in graph.kernels
        for array in (*kernel.equation.invars, *kernel.equation.outvars)
        if array.aval.dtype == bool
    ]


def peak_bytes(graph: Graph, fusions: list[Fusion]) -> float:
    """The most that the intermediate values take at once."""
    last_read = last_reads(fusions)
    changes = np.zeros(len(fusions) + 1)
    for fusion in fusions:
        for node in set(fusion.written) - set(graph.outputs):
            freed_after = max(last_read.get(node, 0), fusion.number)
            changes[fusion.number] += node.nbytes
            changes[freed_after + 1] -= node.nbytes
    return float(changes.cumsum().max())
