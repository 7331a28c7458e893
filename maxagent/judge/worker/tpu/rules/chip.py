"""What the rules need to know of the chip, beyond its row in the hardware table."""

from jax.experimental.pallas import tpu as pltpu

_USUAL_SMEM_BYTES = 2**20  # Every generation since v4 has this much.


def generation() -> int | None:
    """The chip's generation, or None if JAX does not know its kind. Rules that depend on it then accept."""
    return pltpu.get_tpu_info().generation if pltpu.is_tpu_device() else None


def smem_bytes() -> int:
    """The size of a core's scalar memory."""
    return pltpu.get_tpu_info().smem_capacity_bytes if pltpu.is_tpu_device() else _USUAL_SMEM_BYTES
