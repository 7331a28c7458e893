"""Which values XLA would keep in VMEM between fusions, where they cost no traffic."""

from collections.abc import Sequence

from maxagent.judge.worker.tpu.xla_time.fusion import Fusion, last_reads
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Kind, Node


class Residency:
    """A value stays from when it is computed or first read until its last use, if it is small and there is room."""

    def __init__(self, graph: Graph, fusions: list[Fusion], largest_bytes: float, room_bytes: float) -> None:
        self._largest_bytes, self._room_bytes = largest_bytes, room_bytes
        self._last_reads = last_reads(fusions)
        # A kernel's copies are priced as those from main memory, so its operands and results are there.
        self._of_kernels = {node for kernel in graph.kernels for node in (kernel, *kernel.operands)}
        self._outputs = set(graph.outputs)
        self._held: set[Node] = set()
        self._pinned: set[Node] = set()

    def __contains__(self, node: Node) -> bool:
        return node in self._held or node in self._pinned

    def pin(self, node: Node, successors: Sequence[Node] = ()) -> bool:
        """Keep a loop's operand for all its turns, if it fits. `successors` take its place after each."""
        if not self._fits(node) or node in self._of_kernels:
            return False
        self._room_bytes -= node.nbytes
        self._pinned.update({node, *successors} - self._of_kernels)
        return True

    def before(self, fusion: Fusion) -> None:
        for node in fusion.written:
            if node not in self._outputs and node not in self._of_kernels:
                self._keep(node)

    def after(self, fusion: Fusion) -> None:
        for node in [node for node in self._held if self._last_reads.get(node, 0) <= fusion.number]:
            self._held.remove(node)
            self._room_bytes += node.nbytes
        for node, share in fusion.read.items():
            if share == 1 and self._last_reads[node] > fusion.number and fusion.written[0].kind is not Kind.UNFUSED:
                self._keep(node)

    def _fits(self, node: Node) -> bool:
        return node.nbytes <= min(self._largest_bytes, self._room_bytes)

    def _keep(self, node: Node) -> None:
        if node not in self and self._fits(node):
            self._held.add(node)
            self._room_bytes -= node.nbytes
