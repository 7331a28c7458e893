"""The child that starts Flax. It uses JAX's internals, so with the wrong JAX it fails on import or on first use."""

import jax.numpy as jnp
import optax
from flax import nnx


def start() -> None:
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    optimizer.update(model, nnx.jit(nnx.grad(lambda model: model(jnp.ones(1)).sum()))(model))
