"""Writing the text of a kernel that works on one sample at a time."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from maxagent.kernels.worker.drafter.convolution import runtime
from maxagent.kernels.worker.drafter.convolution.reading import ConvolutionForm, WindowSizes
from maxagent.kernels.worker.drafter.convolution.region import (
    AXES,
    CHANNEL,
    COLUMN,
    GROUP,
    MEMBER,
    PLANE,
    ROW,
    Layout,
    is_banded,
    is_total,
    kept_layout,
)
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.kernel_writer import template
from maxagent.kernels.worker.drafter.operations import REDUCTIONS, elementwise
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.sizes import Size, formula
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import Axis
from maxagent.kernels.worker.drafter.writing import Names, Statements, as_tuple, tidy

if TYPE_CHECKING:
    from maxagent.kernels.worker.drafter.convolution.kernel import SampleKernel

_OWN_WORDS = "image filters layer windows sweep kernel band matrices lines outputs scratch operands narrow".split()
_FLAT_LENGTHS = {PLANE: "1", ROW: "planes", COLUMN: "layer.columns"}
# For each reduction, the value with which a total starts, and the operation that adds to it.
_TOTALS = {"reduce_sum": ("0", "add"), "reduce_max": ("-jnp.inf", "max"), "reduce_min": ("jnp.inf", "min")}


class SampleWriter:
    """Names the arrays of one kernel, and writes its passes."""

    def __init__(self, kernel: "SampleKernel") -> None:
        self._kernel = kernel
        sizes = kernel.region.sizes
        self._names = names = Names([*_OWN_WORDS, *vars(runtime), *(axis.name for axis in sizes)])
        self._operands = {
            load: names.fresh(kernel.input_names.get(load.detail.node, "array" if is_banded(load) else "operand"))
            for load in kernel.loads
        }
        self._streams = [names.fresh("out") for _ in kernel.outputs]
        self._scratch = {tile: names.fresh("kept") for tile in kernel.kept}
        self._scratch |= {tile: names.fresh("total") for tile in kernel.totals}
        self._tiles = kernel.region.tiles()
        self._uses = collections.Counter(source for tile in self._tiles for source in tile.inputs)
        self._uses.update([*kernel.kept, *(tile for tile, _ in kernel.outputs)])
        self._summaries: dict[Tile, str] = {}

        # A mean divides by a product of lengths.
        self._size_names: dict[Size, str] = {}
        for count in range(1, len(AXES) + 1):
            for axes in itertools.combinations([axis for axis in sizes if axis != GROUP], count):
                text = " * ".join(axis.name for axis in axes)
                self._size_names.setdefault(Size.product(map(sizes.__getitem__, axes)), f"({text})")

    def write(self, name: str, knob_prefix: str) -> str:
        kernel, sizes = self._kernel, self._kernel.region.sizes
        scratch_layouts = [kept_layout(tile) for tile in kernel.kept]
        scratch_layouts += [(None, *kept_layout(tile.inputs[0])[2:]) for tile in kernel.totals]
        whole = (name for load, name in self._operands.items() if load.detail.node.shape == tuple(map(sizes.get, AXES)))
        return template("convolution").render(
            name=name,
            prefix=knob_prefix,
            windows=_windows(kernel.form) if kernel.form else None,
            precision="lax.Precision.HIGHEST" if kernel.form and kernel.form.is_exact else None,
            is_flat=kernel.is_flat,
            is_narrow=not kernel.region.narrow_tiles.isdisjoint(self._tiles),
            anchor=next(whole, None),
            groups=formula(sizes[GROUP], {sizes[axis]: axis.name for axis in AXES}) if GROUP in sizes else None,
            operands=list(self._operands.values()),
            refs=[
                *(f"{operand}_ref" for operand in self._operands.values()),
                *self._streams,
                *(f"{buffer}_ref" for buffer in self._scratch.values()),
            ],
            outputs=[
                f"{_shape(kernel.output_layout(tile), {})}, {dtype_name(dtype)}" for tile, dtype in kernel.outputs
            ],
            scratch=[_shape(layout, _FLAT_LENGTHS if kernel.is_flat else {}) for layout in scratch_layouts],
            body=self._body(),
        )

    def _body(self) -> list[str]:
        kernel = self._kernel
        body = Statements(self._names)
        for total in kernel.totals:
            ref = f"{self._scratch[total]}_ref"
            body.lines.append(f"{ref}[...] = jnp.full({ref}.shape, {_TOTALS[total.op][0]}, jnp.float32)")
        for number in range(max(kernel.passes_before.values()) + 1):
            for tile in self._tiles:
                if kernel.passes_before[tile] == number and not is_banded(tile):
                    text = self._expression(tile, self._summaries)
                    # Bands refer to it by name, so that it is computed once.
                    self._summaries[tile] = text if tile.op == "number" else body.keep(text, tile.op, uses=2)
            body.lines += self._pass(number)
        for stream, (tile, _) in zip(self._streams, kernel.outputs, strict=True):
            if not is_banded(tile):
                body.lines.append(f"{stream}.send_summary({self._summaries[tile]})")
        return body.lines

    def _pass(self, number: int) -> list[str]:
        """Write a pass over the sample's bands, if anything is left to do after that many."""
        kernel = self._kernel
        banded = {tile for tile in self._tiles if is_banded(tile) and kernel.passes_before[tile] == number}
        kept = [tile for tile in kernel.kept if tile in banded]
        totals = [total for total in kernel.totals if total.inputs[0] in banded]
        stores = {
            stream: tile for stream, (tile, _) in zip(self._streams, kernel.outputs, strict=True) if tile in banded
        }
        roots = [*kept, *(total.inputs[0] for total in totals), *stores.values()]
        if not roots:
            return []

        body = Statements(Names(self._names.taken))
        texts = self._compute(roots, body, stored=kernel.kept if number else ())
        body.lines += [
            f"{self._scratch[tile]}_ref[band.plane, band.rows] = {tidy(self._cast(tile, texts, False))}"
            for tile in kept
        ]
        for total in totals:
            ref = f"{self._scratch[total]}_ref[...]"
            over_rows = f"({self._cast(total.inputs[0], texts, False)}).{REDUCTIONS[total.op]}(axis=0, keepdims=True)"
            over_rows = body.keep(over_rows, total.op, uses=2)
            body.lines.append(f"{ref} = {tidy(elementwise(_TOTALS[total.op][1], [ref, over_rows], is_float=True))}")
        body.lines += [f"{stream}.store(band, {texts[tile]})" for stream, tile in stores.items()]
        name = f"pass_{number + 1}"
        indented = [f"    {line}" for line in body.lines]
        return ["", f"def {name}(band):", *indented, "", f"sweep.run({', '.join([name, *stores])})"]

    def _compute(self, roots: list[Tile], body: Statements, stored: Sequence[Tile]) -> dict[Tile, str]:
        """Add the statements that compute a band of the roots. The `stored` tiles are read from their scratch."""
        texts = dict(self._summaries)
        for tile in ancestors(roots, lambda tile: () if tile in stored or not is_banded(tile) else tile.inputs):
            if tile in stored:
                text = f"{self._scratch[tile]}_ref[band.plane, band.rows]"
                is_narrow = tile in self._kernel.region.narrow_tiles
                texts[tile] = body.keep(f"{text}.astype(narrow)" if is_narrow else text, "block", uses=2)
            elif is_banded(tile):
                texts[tile] = body.keep(self._expression(tile, texts), tile.op, self._uses[tile])
        return texts

    def _cast(self, tile: Tile, texts: dict[Tile, str], to_narrow: bool) -> str:
        """Write a tile in float32, or else in the dtype that a knob chooses for the reference's bfloat16."""
        is_narrow = tile in self._kernel.region.narrow_tiles
        if is_narrow == to_narrow or tile.op == "number" or tile.kind is not ValueKind.FLOAT:
            return texts[tile]
        return f"({texts[tile]}).astype({'narrow' if to_narrow else 'jnp.float32'})"

    def _expression(self, tile: Tile, texts: dict[Tile, str]) -> str:
        if is_total(tile):
            text = f"{self._scratch[tile]}_ref[...]"
            return _reduced(
                tile, f"layer.without_gaps({text}, {_TOTALS[tile.op][0]})" if self._kernel.is_flat else text
            )
        operands = [self._cast(source, texts, tile in self._kernel.region.narrow_tiles) for source in tile.inputs]
        if tile.op in REDUCTIONS:
            return _reduced(tile, operands[0])
        match tile.op:
            case "convolution":
                return "layer.compute(lines_ref, matrices_ref, band)"
            case "number":
                return formula(tile.detail, self._size_names)
            case "load":
                ref = f"{self._operands[tile]}_ref"
                text = f"band.load({ref})" if is_banded(tile) else f"{ref}[0]"
                return f"{text} != 0" if tile.kind is ValueKind.BOOL else text
            case "convert":
                return f"({operands[0]}) != 0" if tile.kind is ValueKind.BOOL else f"jnp.float32({operands[0]})"
        return elementwise(tile.op, operands, is_float=True, y=tile.detail)


def _reduced(tile: Tile, text: str) -> str:
    """Write the part of a reduction that lies within a band."""
    method = REDUCTIONS[tile.op]
    for axis, position in ((CHANNEL, 1), (COLUMN, 2)):
        if axis in tile.detail:
            text = f"({text}).{method}(axis={position}, keepdims=True)"
    return f"reduce_groups(jnp.{method}, {text}, groups)" if MEMBER in tile.detail else text


def _shape(layout: Layout, lengths: Mapping[Axis, str]) -> str:
    return as_tuple(lengths.get(axis, axis.name) if axis else "1" for axis in layout)


def _windows(form: ConvolutionForm) -> list[str]:
    lengths = {
        size: f"{name}.shape[{axis}]"
        for name, node in (("image", form.image), ("filters", form.filters))
        for axis, size in enumerate(node.shape)
    }
    windows = []
    for axis, window in enumerate(form.windows, 1):
        unusual = {field: size for field, size in window._asdict().items() if size != getattr(WindowSizes(), field)}
        options = [f"{field}={formula(size, lengths)}" for field, size in unusual.items() if field != "taps"]
        windows.append(f"Window({', '.join([f'filters.shape[{axis}]', *options])})")
    return windows
