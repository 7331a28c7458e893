"""What the rules need to know of the chip, beyond its row in the hardware table."""

from jax.experimental.pallas import tpu as pltpu

_USUAL_SMEM_BYTES = 2**20  # Of every generation since v4.


def generation() -> int | None:
    """None for a device kind that JAX does not know. Rules that depend on the generation then accept."""
    return pltpu.get_tpu_info().generation if pltpu.is_tpu_device() else None


def smem_bytes() -> int:
    return pltpu.get_tpu_info().smem_capacity_bytes if pltpu.is_tpu_device() else _USUAL_SMEM_BYTES
