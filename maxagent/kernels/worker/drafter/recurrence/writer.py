"""Writing a loop's kernel. It reads a chunk of steps at once, and unrolls them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.kernel_writer import template, template_words
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.recurrence.axes import TIME
from maxagent.kernels.worker.drafter.recurrence.region import reduction_over
from maxagent.kernels.worker.drafter.sizes import formula
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind, write_tiles
from maxagent.kernels.worker.drafter.views import Axis, Labels
from maxagent.kernels.worker.drafter.writing import Names, Statements, as_tuple, tidy

if TYPE_CHECKING:
    from maxagent.kernels.worker.drafter.recurrence.kernel import RecurrenceKernel


class RecurrenceWriter:
    """Names the arrays of one kernel, and fills in its template.

    In a step, every value is a matrix, a row, a column or a single element. Those of the last three that need no state
    are computed beforehand for the whole chunk, with time along the sublanes, where they fill their registers.
    """

    def __init__(self, kernel: "RecurrenceKernel") -> None:
        self._kernel, self._region, self._layout = kernel, kernel.region, kernel.layout
        layout = kernel.layout
        self._indices = {axis: f"b{number}" for number, axis in enumerate(layout.batches)}
        self._lengths = {axis: f"{index}_count" for axis, index in self._indices.items()}
        self._lengths |= {layout.rows: "m"} if layout.rows else {}
        self._lengths |= {layout.columns: "n", TIME: "length"}
        self._size_names = {self._region.sizes[axis]: length for axis, length in self._lengths.items()}

        self._names = names = Names([*template_words(), *self._indices.values(), *self._lengths.values()])
        hints = [kernel.input_names.get(load.detail.node, "series") for load in kernel.loads]
        self._operands = {load: names.fresh(hint) for load, hint in zip(kernel.loads, hints, strict=True)}
        self._outputs = [names.fresh("out") for _ in self._region.outputs]
        self._states = {state.previous: names.fresh("hidden") for state in self._region.states}
        self._passed = dict(zip(kernel.loads, kernel.input_axes, strict=True))

    def write(self, name: str, knob_prefix: str) -> str:
        kernel, region, layout = self._kernel, self._region, self._layout
        outputs = list(zip(self._outputs, region.outputs, kernel.output_axes, strict=True))
        sequences = [(out, region.fused[node].tile, axes) for out, node, axes in outputs if TIME in axes]
        last_states = [(out, region.fused[node].tile, axes) for out, node, axes in outputs if TIME not in axes]

        roots = [*(state.updated for state in region.states), *(tile for _, tile, _ in sequences)]
        per_chunk, in_step = self._per_chunk(roots)
        per_step = Statements(self._names)
        texts = self._write(roots, per_step, self._states | in_step, rows_axis=0)
        state_count = len(region.states)
        return template("recurrence").render(
            name=name,
            prefix=knob_prefix,
            operands=list(self._operands.values()),
            refs=[f"{array}_ref" for array in (*self._operands.values(), *self._outputs, *self._states.values())],
            sizes=[(length, self._read_length(axis)) for axis, length in self._lengths.items()],
            block_m="m" if layout.rows in kernel.whole_axes else f"min({kernel.most_rows}, m)",
            has_rows=layout.rows is not None,
            has_whole_columns=layout.columns in kernel.whole_axes,
            batches=list(self._indices.values()),
            is_reversed=region.is_reversed,
            states=[
                (name, self._step_shape(state.previous.axes), self._initial(state.initial), update)
                for state, name, update in zip(region.states, self._states.values(), texts[:state_count], strict=True)
            ],
            per_chunk=per_chunk,
            per_step=per_step.lines,
            sequences=[
                (out, self._step_shape(axes), text, self._store(out, axes))
                for (out, _, axes), text in zip(sequences, texts[state_count:], strict=True)
            ],
            last_states=[
                (out, f"{self._states[tile]}_ref[...]{'.T' if self._is_column(axes) else ''}")
                for out, tile, axes in last_states
            ],
            in_specs=list(map(self._block_spec, kernel.input_axes)),
            out_specs=list(map(self._block_spec, kernel.output_axes)),
            out_shapes=[
                f"{as_tuple(self._lengths[axis] if axis else '1' for axis in axes)}, {dtype_name(node.dtype)}"
                for _, node, axes in outputs
            ],
        )

    # Sizes and blocks

    def _read_length(self, axis: Axis) -> str:
        load, axes = next(item for item in self._passed.items() if axis in item[1])
        return f"{self._operands[load]}.shape[{axes.index(axis)}]"

    def _block_spec(self, axes: Labels) -> str:
        time_index = "blocks - 1 - step" if self._region.is_reversed else "step"
        cuts: dict[Axis | None, tuple[str, str]] = {axis: ("None", index) for axis, index in self._indices.items()}
        cuts |= {self._layout.rows: ("block_m", "i"), self._layout.columns: ("block_n", "j")}
        cuts |= {TIME: ("block_t", time_index), None: ("1", "0")}
        shape, index = (as_tuple(cuts[axis][part] for axis in axes) for part in (0, 1))
        return f"{shape}, lambda {', '.join([*self._indices.values(), 'i', 'j', 'step'])}: {index}"

    def _step_shape(self, axes: Labels | frozenset[Axis]) -> str:
        in_block = self._layout.in_block(axes)
        rows, columns = self._layout.rows in in_block, self._layout.columns in in_block
        return as_tuple(["block_m" if rows else "1", "block_n" if columns else "1"])

    def _is_column(self, axes: Labels | frozenset[Axis]) -> bool:
        """Whether an array that lies along the lanes in memory is a column in a step."""
        return self._layout.in_block(axes) == [self._layout.rows]

    def _has_rows_before_time(self, axes: Labels) -> bool:
        return self._layout.rows is not None and axes[-3:-1] == (self._layout.rows, TIME)

    def _steps_of(self, ref: str, axes: Labels) -> str:
        return f"{ref}[:, steps]" if self._has_rows_before_time(axes) else f"{ref}[steps]"

    # Arithmetic

    def _is_vector_of_operands(self, tile: Tile) -> bool:
        sources = ancestors([tile])
        are_vectors = all(len(self._layout.in_block(source.axes)) < 2 for source in sources)
        ops = {source.op for source in sources}
        return are_vectors and "load" in ops and "state" not in ops

    def _per_chunk(self, roots: Sequence[Tile]) -> tuple[list[str], dict[Tile, str]]:
        """Return the statements before a chunk's steps, and how step `t` reads each of their results."""

        def is_ready(tile: Tile) -> bool:  # Mosaic cannot transpose a mask, so each step makes its own.
            return tile.op == "load" or (tile.kind is not ValueKind.BOOL and self._is_vector_of_operands(tile))

        ready = list(filter(is_ready, ancestors(roots, lambda tile: () if is_ready(tile) else tile.inputs)))
        body, in_step = Statements(self._names), {}
        for tile, text in zip(ready, self._write(ready, body, {}, rows_axis=1), strict=True):
            is_column = self._is_column(tile.axes)
            hint = f"{self._operands[tile]}_chunk" if tile.op == "load" else "prepared"
            name = body.keep(f"({text}).T" if is_column else text, hint, uses=2)
            if TIME not in tile.axes:
                in_step[tile] = name
            elif len(self._layout.in_block(tile.axes)) == 2:
                in_step[tile] = f"{name}[t]"
            else:
                in_step[tile] = f"{name}[:, t : t + 1]" if is_column else f"{name}[t : t + 1]"
        return body.lines, in_step

    def _write(self, roots: Sequence[Tile], body: Statements, given: Mapping[Tile, str], rows_axis: int) -> list[str]:
        """Write tiles, in whose values the state's rows lie along `rows_axis`."""
        positions = {axis: rows_axis if axis == self._layout.rows else 1 for axis in self._region.reduced}
        forms = {
            reduction_over(op, axis): f"({{0}}).{method}(axis={position}, keepdims=True)"
            for op, method in REDUCTIONS.items()
            for axis, position in positions.items()
        }
        return write_tiles(roots, body, given, self._read, self._size_names, forms)

    def _read(self, tile: Tile, *, keep_dtype: bool = False) -> str:
        """Write the load of a chunk, with time as its first axis."""
        ref, axes = f"{self._operands[tile]}_ref", self._passed[tile]
        text = self._steps_of(ref, axes) if TIME in axes else f"{ref}[...]"
        if tile.kind is ValueKind.FLOAT and tile.detail.node.dtype != "float32":
            text += ".astype(jnp.float32)"
        return f"{text}.swapaxes(0, 1)" if self._has_rows_before_time(axes) else text

    def _initial(self, tile: Tile) -> str:
        """Write a state's first value, which is a number or a load."""
        if tile.op == "number":
            return formula(tile.detail, self._size_names)
        return f"{self._read(tile)}.T" if self._is_column(tile.axes) else self._read(tile)

    def _store(self, output: str, axes: Labels) -> str:
        """Write the statement that stores a chunk, given the list of its steps' values."""
        values = f"{output}_steps"
        if len(self._layout.in_block(axes)) == 2:
            joined = f"jnp.stack({values}){'.swapaxes(0, 1)' if self._has_rows_before_time(axes) else ''}"
        else:
            joined = f"jnp.concatenate({values}, axis=1).T" if self._is_column(axes) else f"jnp.concatenate({values})"
        return f"{self._steps_of(f'{output}_ref', axes)} = {tidy(f'{joined}.astype({output}_ref.dtype)')}"
