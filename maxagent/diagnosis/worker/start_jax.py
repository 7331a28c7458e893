"""The child that starts JAX."""

import jax


def start() -> None:
    jax.device_count()  # Importing JAX does not yet start a back end.
