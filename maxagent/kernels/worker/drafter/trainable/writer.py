"""Writing an attention's two passes, and the function that joins them."""

from typing import TYPE_CHECKING

import numpy as np

from maxagent.kernels.worker.drafter.attention import Attention
from maxagent.kernels.worker.drafter.kernel_writer import KernelWriter, Output, Span, length_name, template
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.sizes import formula
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind, operand_axes
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS, Axis, batch_axes
from maxagent.kernels.worker.drafter.writing import as_tuple

if TYPE_CHECKING:
    from maxagent.kernels.worker.drafter.trainable.kernel import TrainableAttention

# A row's largest score and its sum. Their log-sum-exp would lose the sum beside a mask's fill.
_STATISTICS = Axis("2")


class TrainableWriter(KernelWriter):
    """Writes the forward kernel as any attention's, and what the backward kernel needs to know of it."""

    _kernel: "TrainableAttention"
    saves_statistics = True

    def _outputs(self) -> list[Output]:
        (out,) = super()._outputs()
        statistics = Output("statistics", (*self._region.batches, ROWS, _STATISTICS), np.float32)
        unrounded = [] if out.dtype == np.float32 else [Output("unrounded", out.axes, np.float32)]
        return [out, statistics, *unrounded]

    def _row_sums(self, attention: Attention, for_cpu: bool) -> str:
        """Sum the weights as their product rounds them. Gradients would otherwise magnify the values' common mean."""
        product = attention.weighted.detail
        if product.dtype != np.float32:
            return f"jnp.float32(weights.astype({dtype_name(product.dtype)})).sum(axis=1, keepdims=True)"
        if for_cpu or product.is_exact:
            return super()._row_sums(attention, for_cpu)
        return "dot(weights, jnp.ones((columns.size, 128), jnp.float32))[:, :1]"

    def write(self, name: str, knob_prefix: str, for_cpu: bool) -> str:
        attention, loads = self._kernel.attention, self._kernel.loads
        products = attention.product.detail, attention.weighted.detail
        further = {load: self._as_computed(load) for load in loads[3:]}
        spans = {ROWS: Span("", "rows"), COLUMNS: Span("", "columns")}
        scoring, (scores,) = self._compute([attention.scores], spans, given={attention.product: "scores", **further})
        return template("trainable_attention").render(
            name=name,
            prefix=knob_prefix,
            for_cpu=for_cpu,
            operands=list(self._operand_names.values()),
            sizes=self._size_assignments(),
            batches=[axis.name for axis in self._region.batches],
            batch_indices=[as_tuple(self._batch_indices(operand_axes(load))) for load in loads],
            mask=self._mask_function_body(attention),
            fill=formula(attention.fill.detail, {}) if attention.fill else None,
            scoring=scoring,
            scores=scores,
            dtypes=as_tuple(dtype_name(product.dtype) for product in products),
            precisions=as_tuple("lax.Precision.HIGHEST" if product.is_exact else "None" for product in products),
            shared={number: sums for number, load in enumerate(loads) if (sums := self._sum_over_sharers(load))},
            forward=super().write(f"{name}_forward", knob_prefix, for_cpu),
        )

    def _as_computed(self, load: Tile) -> str:
        """Write a tile of an operand as the scores' arithmetic takes it."""
        forms = {ValueKind.FLOAT: "jnp.float32({})", ValueKind.INT: "{}", ValueKind.BOOL: "{} != 0"}
        return forms[load.kind].format(self._operand_names[load])

    def _sum_over_sharers(self, load: Tile) -> str | None:
        """Write how `summed_over_sharers` makes an operand's gradient of those for each batch, if that takes a step."""
        own_axes = batch_axes(operand_axes(load))
        if own_axes == self._region.batches or load.kind is not ValueKind.FLOAT:
            return None
        lengths: dict[Axis, str] = {}
        for axis in self._region.batches:
            lengths |= self._parts_of(axis, length_name(axis), own_axes)
        return f"{as_tuple(lengths.values())}, {as_tuple(str(list(lengths).index(axis)) for axis in own_axes)}"

    def _parts_of(self, axis: Axis, length: str, own_axes: list[Axis]) -> dict[Axis, str]:
        """Split a batch axis as an operand does, as query heads into key heads and their groups. Give the lengths."""
        depth = len(axis.steps)
        for own in own_axes:
            if own.name == axis.name and len(own.steps) > depth and own.steps[:depth] == axis.steps:
                _, size = own.steps[depth]
                outer, inner = Axis(axis.name, (*axis.steps, ("//", size))), Axis(axis.name, (*axis.steps, ("%", size)))
                group = self._group_names[size]
                return self._parts_of(outer, f"{length} // {group}", own_axes) | self._parts_of(inner, group, own_axes)
        return {axis: length}
