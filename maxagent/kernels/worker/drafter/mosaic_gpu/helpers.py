"""Functions that drafts for Mosaic GPU share. Those that a draft calls are copied into it, so none calls another."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


def zero_padded(array: jax.Array, rows: int, columns: int) -> jax.Array:
    widths = [(0, 0)] * (array.ndim - 2) + [(0, rows - array.shape[-2]), (0, columns - array.shape[-1])]
    return array if array.shape[-2:] == (rows, columns) else jnp.pad(array, widths)


def swizzled_smem(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory as TMA and the tensor cores want it: in tiles of 8 rows, each row as wide as the swizzle."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = next(size for size in (128, 64, 32) if shape[-1] * itemsize % size == 0)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def wgmma_product(left: Any, right: Any) -> jax.Array:
    def multiply(total: Any) -> Any:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def load_block(ref: Any) -> jax.Array:
    """Read from global memory into the registers' layout of an accumulator."""
    whole: Any = {"idx": ()} if jax.__version_info__ < (0, 12) else {}
    return plgpu.load(ref, **whole, layout=plgpu.Layout.WGMMA, optimized=False)


def load_chunk(ref: Any, layout: Any) -> jax.Array:
    whole: Any = {"idx": ()} if jax.__version_info__ < (0, 12) else {}
    return plgpu.load(ref, **whole, layout=layout)


def load_along(ref: Any, axis: int, shape: tuple[int, int]) -> jax.Array:
    """Read a vector that runs along one axis of an accumulator, and repeat it along the other."""
    whole: Any = {"idx": ()} if jax.__version_info__ < (0, 12) else {}
    vector = plgpu.load(ref, **whole, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), plgpu.Layout.WGMMA)


def indices_along(first: Any, axis: int, shape: tuple[int, int]) -> jax.Array:
    return first + plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def store_blocks(blocks: list[jax.Array], tiles: list[Any], destinations: list[Any]) -> None:
    """Write to global memory through `tiles` of shared memory."""
    for block, tile in zip(blocks, tiles, strict=True):
        tile[...] = block.astype(tile.dtype)
    plgpu.commit_smem()
    for tile, destination in zip(tiles, destinations, strict=True):
        plgpu.copy_smem_to_gmem(tile, destination)
    plgpu.wait_smem_to_gmem(0)


def cut_row(length: int, longest: int) -> tuple[int, int]:
    """The length of a chunk, and how many neighbours in it each of the 128 threads reads at once."""
    vectors = [vector for vector in (4, 2, 1) if length % vector == 0]  # Every read is then aligned.
    cuts = [
        (128 * count, vector) for vector in vectors for count in range(vector, min(length, longest) // 128 + 1, vector)
    ]
    return min(cuts, key=lambda cut: pl.cdiv(length, cut[0]) * (cut[0] + 128))  # Few chunks, with little overlap.


def reduce_row(
    terms: Callable[[Any], list[Any]],
    methods: list[str],
    chunk_at: Callable[[Any], Any],
    n: int,
    chunk: int,
    layout: Any,
) -> list[jax.Array]:
    """In one pass over a row, reduce each of the `terms` of its chunks by its method: sum, max or min."""
    neutral = {"sum": 0.0, "max": -jnp.inf, "min": jnp.inf}
    combine = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}

    def add_chunk(number: Any, totals: list[jax.Array]) -> list[jax.Array]:
        columns = chunk_at(number)
        values = terms(columns)
        if n % chunk:  # The last chunk overlaps the one before it, or ends in padding.
            indices = columns.start + plgpu.broadcasted_iota(jnp.int32, (chunk,), 0, layout=layout)
            is_new = (indices >= number * chunk) & (indices < n)
            values = [jnp.where(is_new, value, neutral[method]) for value, method in zip(values, methods, strict=True)]
        return [combine[method](total, value) for method, total, value in zip(methods, totals, values, strict=True)]

    totals = [plgpu.layout_cast(jnp.full((chunk,), neutral[method], jnp.float32), layout) for method in methods]
    totals = lax.fori_loop(0, pl.cdiv(n, chunk), add_chunk, totals)
    return [getattr(total, method)() for total, method in zip(totals, methods, strict=True)]
