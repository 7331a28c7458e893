"""The divergence of a student's distribution from its teacher's, over 1,000 classes: one number for each row."""

import jax
import jax.numpy as jnp

CONFIG = {"examples": 4096, "classes": 1000}
TEMPERATURE = 2.0


def create_inputs(dtype=jnp.bfloat16):
    keys = jax.random.split(jax.random.key(0), 2)
    return tuple(3 * jax.random.normal(key, tuple(CONFIG.values()), dtype) for key in keys)


def workload(student, teacher):
    predicted = jax.nn.log_softmax(student.astype(jnp.float32) / TEMPERATURE)
    wanted = jax.nn.log_softmax(teacher.astype(jnp.float32) / TEMPERATURE)
    return (jnp.exp(wanted) * (wanted - predicted)).sum(axis=-1)
