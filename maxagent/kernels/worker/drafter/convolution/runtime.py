"""The code that drafts of convolutions share. A draft stands alone, so what it uses of this is copied into it.

Arrays in HBM are `[samples, channels, planes, rows, columns]`. A kernel computes a band of rows at a time, as
`[rows, channels, columns]`: the columns fill the lanes however few the channels are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def with_zeros(block: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    def zeros(count: int) -> list[jax.Array]:
        shape = (*block.shape[:axis], count, *block.shape[axis + 1 :])
        return [jnp.zeros(shape, block.dtype)] if count > 0 else []

    return jnp.concatenate([*zeros(before), block, *zeros(after)], axis)


def swap_rows_and_channels(block: jax.Array) -> jax.Array:
    """The result is float32, since only whole words move between sublanes."""
    return block.astype(jnp.float32).transpose(1, 0, 2)


def reduce_groups(reduce: Callable[..., jax.Array], block: jax.Array, groups: int) -> jax.Array:
    """Give every channel the result for its group."""
    grouped = block.reshape(len(block) * groups, -1, block.shape[2])
    return jnp.broadcast_to(reduce(grouped, axis=1, keepdims=True), grouped.shape).reshape(block.shape)


class Window(NamedTuple):
    """How a filter moves along one axis. The input's elements lie `spacing` apart, as in a transposed convolution."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    spacing: int = 1

    @property
    def margin(self) -> int:
        """How many elements of zeros are kept before the input."""
        return max(self.before, 0) // self.spacing

    def outputs(self, inputs: int) -> int:
        padded = self.before + (inputs - 1) * self.spacing + 1 + self.after
        return (padded - (self.taps - 1) * self.dilation - 1) // self.stride + 1

    def reach(self, outputs: int) -> int:
        """How many elements, with the margin, the first `outputs` may read."""
        last = (outputs - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        return max(self.margin + last // self.spacing + 1, 1)

    def reads(self, output: int) -> dict[int, int]:
        """The element that each tap reads for an output. Taps that fall between two elements are left out."""
        places = {tap: output * self.stride + tap * self.dilation - self.before for tap in range(self.taps)}
        return {tap: self.margin + place // self.spacing for tap, place in places.items() if place % self.spacing == 0}


class Band(NamedTuple):
    """Some rows of a plane. The plane is number `phase` of its `period`, and the band is its plane's `number`."""

    period: Any
    phase: int
    plane: Any
    number: Any
    rows: Any

    def load(self, ref: Any) -> jax.Array:
        _, planes, rows, _ = ref.shape
        return swap_rows_and_channels(ref[:, self.plane if planes > 1 else 0, self.rows if rows > 1 else slice(1), :])


class Sweep(NamedTuple):
    """A pass over a sample, in bands of `height` rows. The planes take turns at `phases` sets of taps."""

    planes: int
    rows: int
    height: int
    unroll: bool
    phases: int = 1

    def run(self, body: Callable[[Band], None], *outputs: Any) -> None:
        whole_bands = (self.rows - 1) // self.height

        def visit_plane(period: Any, phase: int) -> None:
            plane = period * self.phases + phase

            def visit_whole_band(number: Any) -> None:
                rows = pl.ds(pl.multiple_of(number * self.height, self.height), self.height)
                body(Band(period, phase, plane, number, rows))

            for output in outputs:
                output.open(plane)
            if whole_bands:
                pl.loop(0, whole_bands, unroll=self.unroll)(visit_whole_band)
            first = whole_bands * self.height
            body(Band(period, phase, plane, whole_bands, pl.ds(first, self.rows - first)))
            for output in outputs:
                output.send(plane)

        def visit_period(period: Any, planes: int = self.phases) -> None:
            for phase in range(planes):
                visit_plane(period, phase)

        periods, leftover = divmod(self.planes, self.phases)
        if periods:
            pl.loop(0, periods)(visit_period)
        visit_period(periods, leftover)


class Convolution:
    """A convolution as one product for each band, whose depth spans all taps and input channels.

    `unfold` lays a sample out in `lines`, where each row holds a shifted copy of its channels for each tap along the
    columns. The patches of a band are then whole rows of registers. `filters` are `[outputs, *taps, inputs]`.
    """

    def __init__(
        self, image: jax.Array, filters: jax.Array, windows: list[Window], height: int, unroll: bool, precision: Any
    ) -> None:
        self.by_plane, self.by_row, by_column = windows
        planes, rows, self.columns = map(Window.outputs, windows, image.shape[2:])
        self.shape = len(image), len(filters), planes, rows, self.columns
        self.precision = precision
        self.sweep = Sweep(planes, rows, height * self.by_row.spacing, unroll, self.by_plane.spacing)
        self.input_sweep = Sweep(image.shape[2], image.shape[3], height, unroll)
        self.band_rows = min(self.sweep.height, rounded_up(rows, self.by_row.spacing))
        self.image, self.by_column = self._with_dense_columns(image, by_column)
        self.shifts = [tap * self.by_column.dilation for tap in range(self.by_column.taps)]

        filters = filters.reshape(*filters.shape[:3], -1)
        self.depth = rounded_up(filters.shape[3], 32 // filters.dtype.itemsize)
        self.matrices = self._matrix_for_each_phase(with_zeros(filters, 3, 0, self.depth - filters.shape[3]))
        kept_planes = max(self.by_plane.margin + image.shape[2], self.by_plane.reach(planes))
        kept_rows = max(self.by_row.margin + image.shape[3], self.by_row.reach(rounded_up(rows, self.band_rows)))
        self.lines = pltpu.VMEM((kept_planes, kept_rows, self.depth, rounded_up(self.columns, 128)), image.dtype)

    def _with_dense_columns(self, image: jax.Array, window: Window) -> tuple[jax.Array, Window]:
        """A kernel cannot step through the lanes, so XLA applies the columns' spacing and stride."""
        if window.stride == window.spacing == 1:
            return image, window
        padding = [(0, 0, 0)] * 4 + [(window.before, window.after, window.spacing - 1)]
        image = lax.pad(image, jnp.zeros((), image.dtype), padding)
        if window.stride == 1:
            return image, Window(window.taps, dilation=window.dilation)
        span = (self.columns - 1) * window.stride + 1
        starts = [tap * window.dilation for tap in range(window.taps)]
        shifted = [lax.slice_in_dim(image, start, start + span, window.stride, axis=4) for start in starts]
        return jnp.concatenate(shifted, 1), Window()

    def _taps(self, plane_phase: int, row_phase: int) -> list[tuple[int, int]]:
        return [(plane, row) for plane in self.by_plane.reads(plane_phase) for row in self.by_row.reads(row_phase)]

    def _matrix_for_each_phase(self, filters: jax.Array) -> jax.Array:
        """Return `[1, plane phases, row phases, outputs, depth]`, with only the taps that each phase uses."""
        plane_phases, row_phases = range(self.by_plane.spacing), range(self.by_row.spacing)
        taps = [self._taps(plane_phase, row_phase) for plane_phase in plane_phases for row_phase in row_phases]
        most = max(1, *map(len, taps))
        unused = jnp.zeros_like(filters[:, 0, 0])
        parts = [[filters[:, plane, row] for plane, row in used] + [unused] * (most - len(used)) for used in taps]
        matrices = jnp.stack([jnp.concatenate(matrix, 1) for matrix in parts])
        return matrices.reshape(1, len(plane_phases), len(row_phases), len(filters), -1)

    def unfold(self, image_ref: Any, lines_ref: Any) -> None:
        window = self.by_column

        def clear(plane: Any) -> None:
            lines_ref[plane] = jnp.zeros(lines_ref.shape[1:], lines_ref.dtype)

        def with_shifts(block: jax.Array, axis: int) -> jax.Array:
            block = with_zeros(block, 2, window.before, window.after)
            starts = [max(-window.before, 0) + shift for shift in self.shifts]
            shifted = jnp.concatenate([block[:, :, start : start + self.columns] for start in starts], axis)
            return with_zeros(shifted, axis, 0, self.depth - shifted.shape[axis])

        def unfold_band(band: Band) -> None:
            block = image_ref[:, band.plane, band.rows, :]
            if len(block) * block.dtype.itemsize % 32:  # The channels do not fill registers until they are repeated.
                lines = swap_rows_and_channels(with_shifts(block, 0))
            else:
                lines = with_shifts(swap_rows_and_channels(block).astype(block.dtype), 1)
            rows = pl.ds(self.by_row.margin + band.rows.start, band.rows.size)
            lines_ref[self.by_plane.margin + band.plane, rows, :, : self.columns] = lines.astype(lines_ref.dtype)

        # No sample overwrites the padding.
        pl.when(pl.program_id(0) == 0)(lambda: pl.loop(0, lines_ref.shape[0])(clear))
        self.input_sweep.run(unfold_band)

    def compute(self, lines_ref: Any, matrices_ref: Any, band: Band) -> jax.Array:
        by_plane, by_row, width = self.by_plane, self.by_row, lines_ref.shape[3]
        first_row = band.number * (self.band_rows // by_row.spacing * by_row.stride)
        rows = pl.ds(first_row, by_row.reach(self.band_rows))
        planes = [band.period * by_plane.stride + plane for plane in by_plane.reads(band.phase).values()]
        lines = [list(lines_ref[plane, rows]) for plane in planes]

        def patches(row: int) -> jax.Array:
            return jnp.concatenate([plane[line] for plane in lines for line in by_row.reads(row).values()])

        results = [jnp.zeros((self.shape[1], width), jnp.float32)] * self.band_rows
        for phase in range(by_row.spacing):
            if taps := self._taps(band.phase, phase):
                members = range(phase, self.band_rows, by_row.spacing)
                matrix = matrices_ref[band.phase, phase, :, : len(taps) * self.depth]
                right = jnp.concatenate([patches(row) for row in members], 1)
                product = jnp.matmul(matrix, right, precision=self.precision, preferred_element_type=jnp.float32)
                results[phase :: by_row.spacing] = jnp.split(product, len(members), 1)
        return jnp.stack(results)[: band.rows.size, :, : self.columns]


class FlatConvolution(Convolution):
    """A convolution of short rows, which lays each plane along the lanes. Its planes then take the place of rows.

    Between two rows lie columns that belong to no output, so it serves only kernels that reduce whole planes.
    """

    def __init__(
        self, image: jax.Array, filters: jax.Array, windows: list[Window], height: int, unroll: bool, precision: Any
    ) -> None:
        by_plane, by_row, by_column = windows
        self.lengths = list(map(Window.outputs, windows, image.shape[2:]))
        padding = [(0, 0, 0)] * 3 + [(window.before, window.after, 0) for window in (by_row, by_column)]
        image = lax.pad(image, jnp.zeros((), image.dtype), padding)
        self.pitch = image.shape[4]
        shifts = [
            row * by_row.dilation * self.pitch + column * by_column.dilation
            for row in range(by_row.taps)
            for column in range(by_column.taps)
        ]
        image = image.reshape(*image.shape[:2], 1, image.shape[2], -1)
        filters = filters.reshape(len(filters), 1, by_plane.taps, len(shifts), -1)
        super().__init__(image, filters, [Window(), by_plane, Window(shifts[-1] + 1)], height, unroll, precision)
        self.shifts = shifts

    def without_gaps(self, block: jax.Array, fill: float) -> jax.Array:
        column = lax.rem(lax.broadcasted_iota(jnp.int32, block.shape, 2), self.pitch)
        return jnp.where(column < self.lengths[2], block, fill)


class OutputStream:
    """An output that leaves plane by plane, through two buffers that take turns."""

    def __init__(self, hbm_ref: Any, buffers_ref: Any, semaphores: Any) -> None:
        self.hbm_ref, self.buffers_ref, self.semaphores = hbm_ref, buffers_ref, semaphores
        self.sample = pl.program_id(0)
        self.planes_before = self.sample * hbm_ref.shape[2]

    def _slot(self, plane: Any) -> Any:
        return lax.rem(self.planes_before + plane, 2)

    def _copy(self, slot: Any, plane: Any) -> Any:
        destination = self.hbm_ref.at[self.sample, :, plane]
        return pltpu.make_async_copy(self.buffers_ref.at[slot], destination, self.semaphores.at[slot])

    def open(self, plane: Any) -> None:
        pl.when(self.planes_before + plane >= 2)(self._copy(self._slot(plane), plane).wait)

    def store(self, band: Band, block: jax.Array) -> None:
        block = swap_rows_and_channels(block).astype(self.buffers_ref.dtype)
        self.buffers_ref[self._slot(band.plane), :, band.rows, :] = block

    def send(self, plane: Any) -> None:
        self._copy(self._slot(plane), plane).start()

    def send_summary(self, block: jax.Array) -> None:
        """Write all of an output that is `[samples, 1, 1, channels, columns]`."""
        self.open(0)
        self.buffers_ref[self._slot(0)] = block.astype(self.buffers_ref.dtype)
        self.send(0)

    def finish(self) -> None:
        samples, _, planes, *_ = self.hbm_ref.shape
        for slot in range(min(2, samples * planes)):
            pl.when(self.sample == samples - 1)(self._copy(slot, 0).wait)


def fetch_sample(hbm_ref: Any, buffers_ref: Any, semaphores: Any) -> Any:
    """Return this step's sample in VMEM, and start to fetch the next. An array of one sample serves every step."""
    sample, samples = pl.program_id(0), hbm_ref.shape[0]

    def copy(number: Any, slot: Any) -> Any:
        return pltpu.make_async_copy(hbm_ref.at[number], buffers_ref.at[slot], semaphores.at[slot])

    pl.when(sample == 0)(copy(0, 0).start)
    if samples == 1:
        pl.when(sample == 0)(copy(0, 0).wait)
        return buffers_ref.at[0]
    slot = lax.rem(sample, 2)
    pl.when(sample < samples - 1)(lambda: copy(sample + 1, 1 - slot).start())
    copy(sample, slot).wait()
    return buffers_ref.at[slot]


def for_each_sample(
    body: Callable[..., None], operands: list[jax.Array], outputs: list[Any], scratch: list[Any], vmem_limit_bytes: int
) -> Any:
    """Call `body` with a sample of each operand, a stream for each output, and the scratch."""
    buffers = [pltpu.VMEM((min(len(array), 2), *array.shape[1:]), array.dtype) for array in operands]
    buffers += [pltpu.VMEM((2, output.shape[1], *output.shape[3:]), output.dtype) for output in outputs]

    def kernel(*refs: Any) -> None:
        *hbm_refs, buffer_refs, semaphores, scratch_refs = refs
        arrays = list(zip(hbm_refs, buffer_refs, semaphores, strict=True))
        samples = [fetch_sample(*array) for array in arrays[: len(operands)]]
        streams = [OutputStream(*array) for array in arrays[len(operands) :]]
        body(*samples, *streams, *scratch_refs)
        for stream in streams:
            stream.finish()

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        kernel,
        grid=(outputs[0].shape[0],),
        in_specs=[in_hbm] * len(operands),
        out_specs=[in_hbm] * len(outputs),
        out_shape=outputs,
        scratch_shapes=[buffers, [pltpu.SemaphoreType.DMA((2,))] * len(buffers), scratch],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=vmem_limit_bytes),
    )(*operands)
