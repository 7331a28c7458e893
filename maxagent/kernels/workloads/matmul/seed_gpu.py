"""Matrix multiplication with Mosaic GPU: TMA copies fill a ring of tiles, and the tensor cores empty it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

BLOCK_M = 128
BLOCK_N = 128
STAGES = 2

KNOBS = {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128, 256], "STAGES": [2, 3, 4, 6]}

BLOCK_K = 64
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def matmul_kernel(
    left: Any, right: Any, out: Any, left_tiles: Any, right_tiles: Any, result: Any, arrived: Any
) -> None:
    rows, columns = pl.ds(lax.axis_index("m") * BLOCK_M, BLOCK_M), pl.ds(lax.axis_index("n") * BLOCK_N, BLOCK_N)
    steps = left.shape[1] // BLOCK_K

    def fetch(step: Any) -> None:
        slot, depth = lax.rem(step, STAGES), pl.ds(step * BLOCK_K, BLOCK_K)
        plgpu.copy_gmem_to_smem(left.at[rows, depth], left_tiles.at[slot], arrived.at[slot])
        plgpu.copy_gmem_to_smem(right.at[depth, columns], right_tiles.at[slot], arrived.at[slot])

    def multiply(total: Any) -> Any:
        for step in range(min(STAGES, steps)):
            fetch(step)

        @pl.loop(0, steps)
        def _step(step: jax.Array) -> None:
            slot = lax.rem(step, STAGES)
            plgpu.barrier_wait(arrived.at[slot])
            plgpu.wgmma(total, left_tiles.at[slot], right_tiles.at[slot])
            plgpu.wgmma_wait(1)  # The product before this one is done, so its slot is free.
            pl.when((step > 0) & (step - 1 + STAGES < steps))(lambda: fetch(step - 1 + STAGES))

        return total[...]

    result[...] = pl.run_scoped(multiply, plgpu.ACC((BLOCK_M, BLOCK_N), jnp.float32)).astype(result.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(result, out.at[rows, columns])
    plgpu.wait_smem_to_gmem(0)


def workload(left: jax.Array, right: jax.Array) -> jax.Array:
    (m, k), n, dtype = left.shape, right.shape[1], left.dtype
    if m % BLOCK_M or k % BLOCK_K or n % BLOCK_N:
        left = jnp.pad(left, ((0, -m % BLOCK_M), (0, -k % BLOCK_K)))
        right = jnp.pad(right, ((0, -k % BLOCK_K), (0, -n % BLOCK_N)))
    tiles = (STAGES, BLOCK_M, BLOCK_K), (STAGES, BLOCK_K, BLOCK_N), (BLOCK_M, BLOCK_N)
    return plgpu.kernel(
        matmul_kernel,
        out_type=jax.ShapeDtypeStruct((len(left), right.shape[1]), dtype),
        scratch_types=[
            *(plgpu.SMEM(shape, dtype, transforms=SWIZZLED) for shape in tiles),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        ],
        grid=(pl.cdiv(m, BLOCK_M), pl.cdiv(n, BLOCK_N)),
        grid_names=("m", "n"),
    )(left, right)[:m, :n]
