"""The gated feed-forward layer in one kernel. The wide activations never leave VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_TOKENS = 256
BLOCK_WIDTH = 256

KNOBS = {
    "BLOCK_TOKENS": [128, 256, 512, 1024, 2048],
    "BLOCK_WIDTH": [128, 256, 512, 1024],
}

TILE_TOKENS = 256
VMEM_LIMIT_BYTES = 56 * 2**20  # Whole rows of a wide model do not fit in a v5's default of 16 MiB.


def swiglu_kernel(tokens_ref: Any, gate_ref: Any, up_ref: Any, down_ref: Any, out_ref: Any, total_ref: Any) -> None:
    step, block = pl.program_id(1), tokens_ref.shape[0]
    tile = block if block % TILE_TOKENS else TILE_TOKENS

    @pl.loop(0, block // tile)
    def _tile(number: jax.Array) -> None:
        rows = pl.ds(pl.multiple_of(number * tile, tile), tile)
        tokens = tokens_ref[rows, :]
        gate, up = (jnp.dot(tokens, ref[...], preferred_element_type=jnp.float32) for ref in (gate_ref, up_ref))
        part = jnp.dot((jax.nn.silu(gate) * up).astype(tokens.dtype), down_ref[...], preferred_element_type=jnp.float32)
        total_ref[rows, :] = part + jnp.where(step == 0, 0.0, total_ref[rows, :])

    @pl.when(step == pl.num_programs(1) - 1)
    def _finish() -> None:
        out_ref[...] = total_ref[...].astype(out_ref.dtype)


def workload(tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    (count, hidden), width = tokens.shape, gate.shape[1]
    block_tokens, block_width = min(BLOCK_TOKENS, count), min(BLOCK_WIDTH, width)
    if spare := -width % block_width:
        gate, up, down = (
            *(jnp.pad(weights, ((0, 0), (0, spare))) for weights in (gate, up)),
            jnp.pad(down, ((0, spare), (0, 0))),
        )
    rows = pl.BlockSpec((block_tokens, hidden), lambda row, step: (row, 0))
    columns = pl.BlockSpec((hidden, block_width), lambda row, step: (0, step))
    return pl.pallas_call(
        swiglu_kernel,
        out_shape=jax.ShapeDtypeStruct(tokens.shape, tokens.dtype),
        grid=(pl.cdiv(count, block_tokens), pl.cdiv(width, block_width)),
        in_specs=[rows, columns, columns, pl.BlockSpec((block_width, hidden), lambda row, step: (step, 0))],
        out_specs=rows,
        scratch_shapes=[pltpu.VMEM((block_tokens, hidden), jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "arbitrary"), vmem_limit_bytes=VMEM_LIMIT_BYTES),
    )(tokens, gate, up, down)
