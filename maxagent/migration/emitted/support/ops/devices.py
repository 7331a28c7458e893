"""What code may ask about the device that it runs on."""

import jax


def device_type() -> str:
    """PyTorch's name for the default device's kind."""
    return "cuda" if jax.default_backend() == "gpu" else jax.default_backend()


def is_device_type(name: str) -> bool:
    """Whether arrays live on the kind of device that PyTorch calls `name`, as in "cpu" or "cuda:0"."""
    return name.partition(":")[0] == device_type()
