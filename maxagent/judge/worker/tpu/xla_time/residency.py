"""Which values XLA would keep in VMEM between fusions, where they cost no traffic."""

from collections.abc import Sequence

from maxagent.judge.worker.tpu.xla_time.fusion import Fusion, last_reads
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Node, NodeKind


class Residency:
    """The values that are in VMEM, as the fusions run one after another.

    A value stays from when it is computed or first read until its last use, if it takes no more than `largest_bytes`
    and enough of `room_bytes` is free.
    """

    def __init__(self, graph: Graph, fusions: list[Fusion], largest_bytes: float, room_bytes: float) -> None:
        self._largest_bytes, self._room_bytes = largest_bytes, room_bytes
        self._last_reads = last_reads(fusions)
        # A kernel's copies are priced as those from main memory, so its operands and results are there.
        self._kernel_arrays = {node for kernel in graph.kernels for node in (kernel, *kernel.operands)}
        self._outputs = set(graph.outputs)
        self._held: set[Node] = set()
        self._pinned: set[Node] = set()

    def __contains__(self, node: Node) -> bool:
        return node in self._held or node in self._pinned

    def pin(self, node: Node, successors: Sequence[Node] = ()) -> bool:
        """Keep a loop's operand for all iterations, and return whether it fits. `successors` replace it after each."""
        if not self._fits(node) or node in self._kernel_arrays:
            return False
        self._room_bytes -= node.nbytes
        self._pinned.update({node, *successors} - self._kernel_arrays)
        return True

    def start(self, fusion: Fusion) -> None:
        """Make room for what the fusion writes."""
        for node in fusion.written:
            if node not in self._outputs and node not in self._kernel_arrays:
                self._keep(node)

    def finish(self, fusion: Fusion) -> None:
        """Free what nothing reads again, and keep what the fusion has read whole and a later one needs."""
        dead = [node for node in self._held if self._last_reads.get(node, 0) <= fusion.number]
        for node in dead:
            self._held.remove(node)
            self._room_bytes += node.nbytes
        if fusion.root.kind is NodeKind.UNFUSED:
            return
        for node, share in fusion.read.items():
            if share == 1 and self._last_reads[node] > fusion.number:
                self._keep(node)

    def _fits(self, node: Node) -> bool:
        return node.nbytes <= min(self._largest_bytes, self._room_bytes)

    def _keep(self, node: Node) -> None:
        if node not in self and self._fits(node):
            self._held.add(node)
            self._room_bytes -= node.nbytes
