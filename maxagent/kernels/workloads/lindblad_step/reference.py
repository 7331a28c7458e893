"""What one Euler step of the Lindblad master equation adds to each density matrix of a batch.

With G = -iH - ½ Σ L†L, that is dt (Gρ + ρG† + Σ LρL†). The change is returned, since a small one would be lost in the
rounding of the state. A TPU has no complex type, so each matrix has an axis for its real and imaginary parts.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

CONFIG = {"batch": 512, "levels": 256, "jumps": 4}
TIME_STEP = 0.01


def adjoint(matrix: jax.Array) -> jax.Array:
    return jnp.stack([matrix[..., 0, :, :].mT, -matrix[..., 1, :, :].mT], axis=-3)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    (a, b), (c, d) = jnp.unstack(left, axis=-3), jnp.unstack(right, axis=-3)
    return jnp.stack([a @ c - b @ d, a @ d + b @ c], axis=-3)


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    """The states, each one's G, and the jump operators that they share."""
    batch, levels = CONFIG["batch"], CONFIG["levels"]
    counts, keys = (batch, batch, CONFIG["jumps"]), jax.random.split(jax.random.key(0), 3)
    roots, drives, jumps = (
        jax.random.normal(key, (count, 2, levels, levels)) * (2 * levels) ** -0.5
        for key, count in zip(keys, counts, strict=True)
    )
    hamiltonians = drives + adjoint(drives)
    generators = (
        jnp.stack([hamiltonians[:, 1], -hamiltonians[:, 0]], axis=1) - product(adjoint(jumps), jumps).sum(0) / 2
    )
    return tuple(array.astype(dtype) for array in (product(roots, adjoint(roots)) / levels, generators, jumps))


def workload(states: jax.Array, generators: jax.Array, jumps: jax.Array) -> jax.Array:
    jumped = product(product(jumps[:, None], states), adjoint(jumps)[:, None]).sum(axis=0)
    return TIME_STEP * (product(generators, states) + product(states, adjoint(generators)) + jumped)


def get_flops() -> int:
    """A complex product is four real ones."""
    return 8 * CONFIG["batch"] * CONFIG["levels"] ** 3 * (2 + 2 * CONFIG["jumps"])
