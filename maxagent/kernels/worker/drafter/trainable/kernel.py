"""Finding each attention of a graph, and making it a call that JAX can differentiate."""

import dataclasses
from collections.abc import Mapping

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.attention import Attention, find_attention
from maxagent.kernels.worker.drafter.fusion import Abilities, DoesNotFit, Region
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.kernel import Kernel, as_passed
from maxagent.kernels.worker.drafter.planning import fuse_around, product_anchors
from maxagent.kernels.worker.drafter.trainable.writer import TrainableWriter
from maxagent.kernels.worker.drafter.views import ROWS

# What comes before the products is left to JAX. A mask that is added stays so, since gradients pass through its fill.
_ABILITIES = Abilities(computes_factors=False, selects_for_added_masks=False)


class TrainableAttention(Kernel):
    """An attention and nothing after it. Its operands start with the query, the key and the value."""

    attention: Attention

    def __init__(self, region: Region, input_names: Mapping[Node, str]) -> None:
        super().__init__(region, input_names)
        factors = [*self.attention.product.inputs, self.attention.weighted.inputs[1]]
        self.loads = [*factors, *(load for load in self.loads if load not in factors)]
        self.call.inputs = list(map(as_passed, self.loads))

    @property
    def summary(self) -> str:
        return "attention with its backward pass"

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        sizes = {axis.name: size.full for axis, size in self.region.sizes.items()}
        operand_bytes = self._vmem_bytes(sizes | {"m": blocks.LARGE_BLOCK})
        return blocks.for_trainable_attention(sizes, super().knobs(vmem_mib), operand_bytes, vmem_mib)

    def write(self, name: str, knob_prefix: str) -> str:
        return TrainableWriter(self).write(name, knob_prefix, for_cpu=False)

    def write_for_cpu(self, name: str, knob_prefix: str) -> str:
        return TrainableWriter(self).write(name, knob_prefix, for_cpu=True)


def fuse_trainable(graph: Graph, input_names: Mapping[Node, str]) -> list[Kernel]:
    """Put a kernel into `graph` for each of its attentions, and leave all else as it is."""
    return fuse_around(
        graph, product_anchors(graph), lambda anchor: TrainableAttention(_attention_at(graph, anchor), input_names)
    )


def _attention_at(graph: Graph, anchor: Node) -> Region:
    region = Region(graph, anchor, whole_rows=True, abilities=_ABILITIES)
    attention = find_attention(region)
    if attention is None or ROWS not in attention.product.inputs[0].axes:
        raise DoesNotFit
    region.outputs = [next(node for node, fused in region.fused.items() if fused.tile is attention.weighted)]
    # The backward kernels take the keys as rows, however they lie in memory.
    product, key = attention.product, attention.product.inputs[1]
    key.detail = dataclasses.replace(key.detail, is_transposed=True)
    product.detail = dataclasses.replace(product.detail, right_is_transposed=True)
    return region
