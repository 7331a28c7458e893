"""A matmul of two MXFP4 matrices, [m, k] by the transpose of [n, k].

A byte holds two E2M1 codes, the earlier in its low half. Each 32 codes of a row share a scale of 2 ** (byte - 127).
"""

import jax
import jax.numpy as jnp

CONFIG = {"m": 8192, "k": 4096, "n": 14336}
PEAK_DTYPE = "float4"


def create_inputs() -> tuple[jax.Array, ...]:
    keys, arrays = iter(jax.random.split(jax.random.key(0), 4)), []
    for rows in (CONFIG["m"], CONFIG["n"]):
        arrays.append(jax.random.bits(next(keys), (rows, CONFIG["k"] // 2), jnp.uint8))
        arrays.append(jax.random.randint(next(keys), (rows, CONFIG["k"] // 32), 122, 128).astype(jnp.uint8))
    return tuple(arrays)


def _values(codes: jax.Array, scales: jax.Array) -> jax.Array:
    halves = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, 32)
    exponents, fractions = (halves >> 1 & 3).astype(jnp.float32), (halves & 1) / 2
    sizes = jnp.where(exponents == 0, fractions, (1 + fractions) * 2 ** (exponents - 1))
    values = jnp.where(halves < 8, sizes, -sizes) * 2 ** (scales[..., None].astype(jnp.float32) - 127)
    return values.reshape(len(codes), -1).astype(jnp.bfloat16)  # Which holds them exactly.


def workload(left: jax.Array, left_scales: jax.Array, right: jax.Array, right_scales: jax.Array) -> jax.Array:
    return _values(left, left_scales) @ _values(right, right_scales).T


def get_flops() -> int:
    return 2 * CONFIG["m"] * CONFIG["k"] * CONFIG["n"]
