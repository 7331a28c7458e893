"""A grouped matmul. The grid visits each block of rows once for every group that has rows in it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_M = 256
BLOCK_K = 512
BLOCK_N = 512

KNOBS = {
    "BLOCK_M": [128, 256, 512, 1024],
    "BLOCK_K": [512, 1024, 2048, 4096],
    "BLOCK_N": [512, 1024, 2048],
}


def grouped_kernel(visits: Any, rows_ref: Any, weights_ref: Any, out_ref: Any, total_ref: Any) -> None:
    visit, step = pl.program_id(1), pl.program_id(2)
    part = jnp.dot(rows_ref[...], weights_ref[...], preferred_element_type=jnp.float32)
    total_ref[...] = part + jnp.where(step == 0, 0.0, total_ref[...])

    @pl.when(step == pl.num_programs(2) - 1)
    def _finish() -> None:
        # Rows before this group's are another visit's. Those after them will be written again.
        rows = visits[1, visit] * out_ref.shape[0] + jax.lax.broadcasted_iota(jnp.int32, out_ref.shape, 0)
        merged = jnp.where(rows >= visits[2, visit], total_ref[...], out_ref[...].astype(jnp.float32))
        out_ref[...] = merged.astype(out_ref.dtype)


def plan_visits(sizes: jax.Array, rows: int, block_m: int) -> tuple[jax.Array, jax.Array]:
    """How many there are, and for each its group, its block of rows, and the group's first row."""
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    counts = jnp.where(sizes > 0, pl.cdiv(ends, block_m) - starts // block_m, 0)
    numbers = jnp.arange(len(sizes) + pl.cdiv(rows, block_m))[:, None] - (jnp.cumsum(counts) - counts)
    fields = jnp.broadcast_arrays(jnp.arange(len(sizes)), starts // block_m + numbers, starts)
    return counts.sum(), jnp.where((numbers >= 0) & (numbers < counts), jnp.stack(fields), 0).sum(axis=2)


def workload(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    (m, k), n = rows.shape, weights.shape[2]
    block_m, block_k, block_n = min(BLOCK_M, m), min(BLOCK_K, k), min(BLOCK_N, n)
    if spare := -k % block_k:
        rows, weights = jnp.pad(rows, ((0, 0), (0, spare))), jnp.pad(weights, ((0, 0), (0, spare), (0, 0)))
    count, visits = plan_visits(sizes, m, block_m)
    return pl.pallas_call(
        grouped_kernel,
        out_shape=jax.ShapeDtypeStruct((m, n), rows.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(n, block_n), count, pl.cdiv(k, block_k)),
            in_specs=[
                pl.BlockSpec((block_m, block_k), lambda column, visit, step, visits: (visits[1, visit], step)),
                pl.BlockSpec(
                    (None, block_k, block_n), lambda column, visit, step, visits: (visits[0, visit], step, column)
                ),
            ],
            out_specs=pl.BlockSpec((block_m, block_n), lambda column, visit, step, visits: (visits[1, visit], column)),
            scratch_shapes=[pltpu.VMEM((block_m, block_n), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
    )(visits, rows, weights)
