"""An expert layer in one kernel. Each grid step is a pass over up to `CAPACITY` rows of one expert.

A pass keeps its rows in VMEM while the expert's weights stream by: first gate and up, which give the activations, and
then down. Every product spans its whole depth, so nothing is accumulated, and a group is padded only to `GRAIN` rows.
A group is cut into passes of nearly equal length, since the matrix units idle on a short one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

CAPACITY = 256
BLOCK_WIDTH = 256
BLOCK_HIDDEN = 512
GRAIN = 128

KNOBS = {
    "CAPACITY": [256, 384, 512, 640, 768],
    "BLOCK_WIDTH": [256, 512],
    "BLOCK_HIDDEN": [512, 1024, 1536, 2048],
    "GRAIN": [32, 64, 128],  # Each size of a pass is compiled separately, so a finer grain would bloat the code.
}

ALIGNMENT = 16  # A copy starts and ends on a multiple of this many rows.
VMEM_LIMIT_BYTES = 60 * 2**20


def on_enough_rows(count: jax.Array, body: Callable[[Any], None]) -> None:
    """A product's size is fixed when it is compiled, so there is a branch for each size that a pass may need."""

    def bisect(sizes: list[int]) -> None:
        if len(sizes) == 1:
            body(pl.ds(0, sizes[0]))
            return
        smaller, larger = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        jax.lax.cond(count <= smaller[-1], lambda: bisect(smaller), lambda: bisect(larger))

    bisect([size for size in range(GRAIN, CAPACITY + 1, GRAIN) if 2 * size > CAPACITY])


def expert_kernel(passes: Any, rows: Any, gate: Any, up: Any, down: Any, out: Any, *scratch: Any) -> None:
    resident, activations, gate_up, down_blocks, results, shared, semaphores = scratch
    block_width, block_hidden = gate_up.shape[-1], down_blocks.shape[-1]
    width_blocks, hidden_blocks = gate.shape[2] // block_width, down.shape[2] // block_hidden
    this = pl.program_id(0)
    is_last, count = this == pl.num_programs(0) - 1, passes[2, this]

    def span(number: Any) -> tuple[Any, Any]:
        size = pl.multiple_of(passes[2, number], ALIGNMENT)
        return pl.ds(pl.multiple_of(passes[1, number], ALIGNMENT), size), pl.ds(0, size)

    def columns(block: Any, size: int) -> Any:
        return pl.ds(pl.multiple_of(block * size, size), size)

    def fetch_rows(number: Any) -> list[Any]:
        there, here = span(number)
        return [pltpu.make_async_copy(rows.at[there], resident.at[here], semaphores.at[0, 0])]

    def fetch_gate_up(number: Any, block: Any) -> list[Any]:
        sources = (weights.at[passes[0, number], :, columns(block, block_width)] for weights in (gate, up))
        return [
            pltpu.make_async_copy(source, gate_up.at[block % 2, which], semaphores.at[1 + which, block % 2])
            for which, source in enumerate(sources)
        ]

    def fetch_down(block: Any) -> list[Any]:
        source = down.at[passes[0, this], :, columns(block, block_hidden)]
        return [pltpu.make_async_copy(source, down_blocks.at[block % 2], semaphores.at[3, block % 2])]

    def store(block: Any) -> list[Any]:
        there, here = span(this)
        target = out.at[there, columns(block, block_hidden)]
        return [pltpu.make_async_copy(results.at[block % 2, here], target, semaphores.at[4, block % 2])]

    def start(copies: list[Any]) -> None:
        for copy in copies:
            copy.start()

    def wait(copies: list[Any]) -> None:
        for copy in copies:
            copy.wait()

    pl.when(this == 0)(lambda: start(fetch_rows(0) + fetch_gate_up(0, 0)))
    start(fetch_down(0))
    wait(fetch_rows(this))

    @pl.loop(0, width_blocks)
    def _activate(block: jax.Array) -> None:
        pl.when(block + 1 < width_blocks)(lambda: start(fetch_gate_up(this, block + 1)))
        wait(fetch_gate_up(this, block))

        def activate(held: Any) -> None:
            gated, raised = (
                jnp.dot(resident[held, :], gate_up[block % 2, which], preferred_element_type=jnp.float32)
                for which in (0, 1)
            )
            activations[held, columns(block, block_width)] = (jax.nn.silu(gated) * raised).astype(activations.dtype)

        on_enough_rows(count, activate)

    pl.when(~is_last)(lambda: start(fetch_rows(this + 1) + fetch_gate_up(this + 1, 0)))

    @pl.loop(0, hidden_blocks)
    def _project(block: jax.Array) -> None:
        pl.when(block + 1 < hidden_blocks)(lambda: start(fetch_down(block + 1)))
        pl.when(block >= 2)(lambda: wait(store(block - 2)))
        wait(fetch_down(block))
        result = results.at[block % 2]

        def project(held: Any) -> None:
            product = jnp.dot(activations[held, :], down_blocks[block % 2], preferred_element_type=jnp.float32)
            result[held, :] = product.astype(result.dtype)

        on_enough_rows(count, project)
        # The first few rows may belong to the pass before, whose last ones were kept for this.
        is_own = jax.lax.broadcasted_iota(jnp.int32, (ALIGNMENT, block_hidden), 0) >= passes[3, this]
        merged = jnp.where(is_own, result[:ALIGNMENT, :].astype(jnp.float32), shared[block])
        result[:ALIGNMENT, :] = merged.astype(result.dtype)
        shared[block] = result[pl.ds(pl.multiple_of(count - ALIGNMENT, ALIGNMENT), ALIGNMENT), :].astype(jnp.float32)
        start(store(block))

    for block in range(max(hidden_blocks - 2, 0), hidden_blocks):
        wait(store(block))


def plan_passes(sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """How many there are, and for each its expert, first row, length, and how many of its rows are another's."""
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    firsts = starts // ALIGNMENT * ALIGNMENT
    grains = pl.cdiv(ends - firsts, GRAIN)
    counts = jnp.where(sizes > 0, pl.cdiv(grains, CAPACITY // GRAIN), 0)
    numbers = jnp.arange(2 * len(sizes) + rows // CAPACITY)[:, None] - (jnp.cumsum(counts) - counts)
    first, stop = (firsts + number * grains // jnp.maximum(counts, 1) * GRAIN for number in (numbers, numbers + 1))
    length = jnp.minimum(stop, pl.cdiv(ends, ALIGNMENT) * ALIGNMENT) - first
    fields = jnp.broadcast_arrays(jnp.arange(len(sizes)), first, length, jnp.maximum(starts - first, 0))
    return counts.sum(), jnp.where((numbers >= 0) & (numbers < counts), jnp.stack(fields), 0).sum(axis=2)


def padded(array: jax.Array, *multiples: int) -> jax.Array:
    widths = [(0, -length % multiple) for length, multiple in zip(array.shape, multiples, strict=True)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array


def workload(rows: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, sizes: jax.Array) -> jax.Array:
    (count, hidden), dtype = rows.shape, rows.dtype
    block_width, block_hidden = (
        min(most, size + -size % 128) for most, size in ((BLOCK_WIDTH, gate.shape[2]), (BLOCK_HIDDEN, hidden))
    )
    rows, down = padded(rows, ALIGNMENT, 128), padded(down, 1, block_width, block_hidden)
    gate, up = (padded(weights, 1, 128, block_width) for weights in (gate, up))
    steps, passes = plan_passes(sizes, count)
    in_memory = pl.BlockSpec(memory_space=pl.ANY)
    out = pl.pallas_call(
        expert_kernel,
        out_shape=jax.ShapeDtypeStruct((len(rows), down.shape[2]), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(steps,),
            in_specs=[in_memory] * 4,
            out_specs=in_memory,
            scratch_shapes=[
                pltpu.VMEM((CAPACITY, rows.shape[1]), dtype),
                pltpu.VMEM((CAPACITY, down.shape[1]), dtype),
                pltpu.VMEM((2, 2, gate.shape[1], block_width), dtype),
                pltpu.VMEM((2, down.shape[1], block_hidden), dtype),
                pltpu.VMEM((2, CAPACITY, block_hidden), dtype),
                pltpu.VMEM((down.shape[2] // block_hidden, ALIGNMENT, block_hidden), jnp.float32),
                pltpu.SemaphoreType.DMA((5, 2)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=VMEM_LIMIT_BYTES),
    )(passes, rows, gate, up, down)
    return out[:count, :hidden]
