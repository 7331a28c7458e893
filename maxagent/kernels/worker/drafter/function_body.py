"""Traces of some code as the body of a plain JAX function, with no kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.plain import PlainWriter
from maxagent.kernels.worker.drafter.reading import read_graph
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.writing import Names, as_tuple


def write_function_body(
    jaxprs: Sequence[Any], arguments: list[str], sizes: Mapping[Size, str], names: Names
) -> list[str]:
    """Write the lines of a function whose parameters are `arguments`, from its jaxprs at one or more shapes.

    `sizes` are in scope. Raises `CannotDraft`, or `Unexplained` if the jaxprs differ by more than those.
    """
    body = _InputShapesWriter(read_graph(jaxprs), arguments, dict(sizes), names)
    returned = body.results[0] if len(body.results) == 1 else as_tuple(body.results)
    return [*body.lines, f"return {returned}"]


class _InputShapesWriter(PlainWriter):
    """Reads each fixed length that an input has from that input, so that the code can shrink."""

    def __init__(self, graph: Graph, arguments: list[str], sizes: dict[Size, str], names: Names) -> None:
        self._input_lengths: dict[Size, str] = {}
        for node, name in zip(graph.inputs, arguments, strict=True):
            for axis, size in enumerate(node.shape):
                if size.is_fixed and size.full > 1:
                    self._input_lengths.setdefault(size, f"{name}.shape[{axis}]")
        super().__init__(graph, arguments, sizes, names)

    def _shape(self, node: Node) -> str:
        return as_tuple(self._input_lengths.get(size) or self._size(size) for size in node.shape)
