"""The simulation of a TPU's default matmul precision."""

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.worker.jax.tpu_rounding import rounded_operands


def rounded(array):
    return array.astype(jnp.bfloat16).astype(np.float64)


def test_the_drift_simulation_equals_numpy_on_rounded_operands():
    left, right = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
    inner = jax.jit(jnp.matmul)
    products = [
        jnp.matmul,
        inner,
        lambda a, b: jax.lax.scan(lambda _, row: (None, row @ b), None, a)[1],
        lambda a, b: jax.lax.conv(a[..., None], b.T[..., None], (1,), "VALID")[..., 0],
        lambda a, b: jax.lax.ragged_dot(a, jnp.stack([b, b]), jnp.array([5, 11])),
    ]
    exact = left.astype(np.float64) @ right
    np.testing.assert_allclose(inner(left, right), exact, atol=1e-5)
    with rounded_operands():
        for product in (*products, *map(jax.jit, products)):
            np.testing.assert_allclose(product(left, right), rounded(left) @ rounded(right), atol=1e-5)
        np.testing.assert_allclose(jnp.matmul(left, right, precision="highest"), exact, atol=1e-5)
    np.testing.assert_allclose(inner(left, right), exact, atol=1e-5)
