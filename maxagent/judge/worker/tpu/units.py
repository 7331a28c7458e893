"""The work that a TPU core's units do, and the cycles that it takes them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import dtypes

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.kernels.hardware import TpuUnits

SUBLANES, LANES = 8, 128
REGISTER_BYTES = 4 * SUBLANES * LANES


@dataclass
class Work:
    """`matrix` and `waiting` are in cycles. The rest count instructions, each on one register."""

    matrix: float = 0  # Of all matrix units together.
    vector: float = 0
    transcendental: float = 0
    cross_lane: float = 0
    loads: float = 0
    stores: float = 0
    fills: float = 0  # Loads of what was spilled.
    spills: float = 0
    scalar: float = 0
    waiting: float = 0  # No unit works meanwhile.

    def __add__(self, other: Self) -> Self:
        return type(self)(*(own + added for own, added in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> Self:
        return dataclasses.replace(self, **{unit: factor * amount for unit, amount in vars(self).items()})

    def busy_cycles(self, units: TpuUnits, fitted: FittedConstants) -> dict[str, float]:
        """For each unit, under the name that it has in a TPU's profiles."""
        return {
            "MXU": self.matrix,
            "VALU": self.vector / units.vector,
            "EUP": self.transcendental / units.transcendental,
            "XLU": self.cross_lane * fitted.cross_lane_cycles / units.cross_lane,
            "VLOAD": (self.loads + self.fills) / units.loads,
            "VSTORE": (self.stores + self.spills) / units.stores,
            "SALU": self.scalar / units.scalar,
        }

    def cycles(self, units: TpuUnits, fitted: FittedConstants) -> float:
        busy = self.busy_cycles(units, fitted).values()
        return max(busy) + fitted.unhidden_share * (sum(busy) - max(busy)) + self.waiting


def bits_of(dtype: Any) -> int:
    """A mask takes a whole word of a register, and a random key or a semaphore two."""
    if jnp.issubdtype(dtype, dtypes.extended):
        return 64
    if dtype == dtypes.float0:
        return 0
    return 32 if dtype == jnp.bool_ else dtypes.itemsize_bits(dtype)


def registers(shape: Sequence[int], bits: int = 32) -> int:
    """That hold an array. Its last two axes are padded to whole ones, and narrow types pack rows together."""
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading) * math.ceil(rows * bits / (32 * SUBLANES)) * math.ceil(columns / LANES)
