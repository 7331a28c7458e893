"""What code may ask about the device that it runs on."""

import jax


def device_type() -> str:
    """PyTorch's name for the default device's kind."""
    return "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
