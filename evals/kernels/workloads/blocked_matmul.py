"""A square bfloat16 matmul, blocked as in the Pallas tutorial whose timings it is compared with."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

SETTINGS = {"size": 1024, "blocks": [], "transposed": False}  # Without blocks it is left to XLA.


def create_inputs():
    shape = (SETTINGS["size"],) * 2
    return tuple(jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed in (0, 1))


def accumulate(left, right, out, total):
    step, contracted = pl.program_id(2), ((1,), (int(SETTINGS["transposed"]),))

    @pl.when(step == 0)
    def _start():
        total[...] = jnp.zeros_like(total)

    total[...] += jax.lax.dot_general(left[...], right[...], (contracted, ((), ())), preferred_element_type=total.dtype)

    @pl.when(step == pl.num_programs(2) - 1)
    def _finish():
        out[...] = total[...].astype(out.dtype)


def workload(left, right):
    if not SETTINGS["blocks"]:
        return left @ right
    (m, k, n), order = SETTINGS["blocks"], -1 if SETTINGS["transposed"] else 1
    return pl.pallas_call(
        accumulate,
        jax.ShapeDtypeStruct(left.shape, left.dtype),
        grid=tuple(len(left) // size for size in (m, n, k)),
        in_specs=[
            pl.BlockSpec((m, k), lambda row, column, step: (row, step)),
            pl.BlockSpec((k, n)[::order], lambda row, column, step: (step, column)[::order]),
        ],
        out_specs=pl.BlockSpec((m, n), lambda row, column, step: (row, column)),
        scratch_shapes=[pltpu.VMEM((m, n), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(left, right)
