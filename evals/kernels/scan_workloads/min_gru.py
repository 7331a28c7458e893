"""The minimal GRU, whose gates do not read the state, as an associative scan."""

import jax
import jax.numpy as jnp

CONFIG = {"batch": 8, "seq": 1024, "width": 1024}


def create_inputs(dtype=jnp.float32):
    return tuple(jax.random.normal(key, tuple(CONFIG.values()), dtype) for key in jax.random.split(jax.random.key(0)))


def workload(gate, candidate):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    z = jax.nn.sigmoid(gate)
    return jax.lax.associative_scan(combine, (1 - z, z * candidate), axis=1)[1]
