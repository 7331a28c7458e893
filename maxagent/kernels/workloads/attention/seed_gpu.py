"""Causal flash attention with Mosaic GPU: a warpgroup takes a block of queries through the keys up to its diagonal."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

BLOCK_Q = 64
BLOCK_K = 128
STAGES = 2

KNOBS = {"BLOCK_Q": [64, 128], "BLOCK_K": [64, 128], "STAGES": [1, 2, 3]}

MASKED = -1e30  # Finite, so that a row with nothing to see in a block gives no NaN.
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def product(left: Any, right: Any) -> jax.Array:
    def multiply(total: Any) -> Any:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def attention_kernel(query: Any, key: Any, value: Any, out: Any, *scratch: Any) -> None:
    queries, keys, values, weights, has_queries, has_keys = scratch
    head, first, head_dim = lax.axis_index("heads"), lax.axis_index("rows") * BLOCK_Q, query.shape[2]
    blocks = lax.div(first + BLOCK_Q + BLOCK_K - 1, BLOCK_K)

    def fetch(block: Any) -> None:
        @pl.when(block < blocks)
        def _copy() -> None:
            slot, span = lax.rem(block, STAGES), pl.ds(block * BLOCK_K, BLOCK_K)
            plgpu.copy_gmem_to_smem(key.at[head, :, span], keys.at[slot], has_keys.at[slot])
            plgpu.copy_gmem_to_smem(value.at[head, span], values.at[slot], has_keys.at[slot])

    def spread(column: jax.Array, width: int) -> jax.Array:
        return lax.broadcast_in_dim(column, (BLOCK_Q, width), (0,))

    def visit(block: Any, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (peak, denominator, numerator), slot = running, lax.rem(block, STAGES)
        plgpu.barrier_wait(has_keys.at[slot])
        scores = product(queries, keys.at[slot]) * head_dim**-0.5
        rows, columns = (
            plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
        )
        scores = jnp.where(block * BLOCK_K + columns <= first + rows, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        exponentials, decay = jnp.exp(scores - spread(new_peak, BLOCK_K)), jnp.exp(peak - new_peak)
        weights[...] = exponentials.astype(weights.dtype)
        plgpu.commit_smem()
        numerator = spread(decay, head_dim) * numerator + product(weights, values.at[slot])
        fetch(block + STAGES)
        return new_peak, decay * denominator + exponentials.sum(axis=1), numerator

    plgpu.copy_gmem_to_smem(query.at[head, pl.ds(first, BLOCK_Q)], queries, has_queries)
    for block in range(min(STAGES, key.shape[2] // BLOCK_K)):
        fetch(block)
    plgpu.barrier_wait(has_queries)
    zeros = plgpu.layout_cast(jnp.zeros((BLOCK_Q, head_dim), jnp.float32), plgpu.Layout.WGMMA)
    _, denominator, numerator = lax.fori_loop(0, blocks, visit, (zeros.sum(axis=1) + MASKED, zeros.sum(axis=1), zeros))
    queries[...] = (numerator / spread(denominator, head_dim)).astype(queries.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(queries, out.at[head, pl.ds(first, BLOCK_Q)])
    plgpu.wait_smem_to_gmem(0)


def workload(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    heads, seq, head_dim = query.shape
    if spare := -seq % max(BLOCK_Q, BLOCK_K):  # It comes after every real query, so the causal mask hides it.
        query, key, value = (jnp.pad(array, ((0, 0), (0, spare), (0, 0))) for array in (query, key, value))
    tiles = (BLOCK_Q, head_dim), (STAGES, head_dim, BLOCK_K), (STAGES, BLOCK_K, head_dim), (BLOCK_Q, BLOCK_K)
    return plgpu.kernel(
        attention_kernel,
        out_type=jax.ShapeDtypeStruct(query.shape, query.dtype),
        scratch_types=[
            *(plgpu.SMEM(shape, query.dtype, transforms=SWIZZLED) for shape in tiles),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        ],
        grid=(heads, (seq + spare) // BLOCK_Q),
        grid_names=("heads", "rows"),
    )(query, key.mT, value)[:, :seq]
