"""The work that a TPU core's functional units do, and the cycles that it takes them."""

from dataclasses import dataclass
from typing import Self

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.kernels.hardware import TpuUnits


@dataclass
class Work:
    """An amount of work for each unit. `matrix` and `waiting` are cycles, and the rest count instructions."""

    matrix: float = 0  # The cycles of all matrix units together.
    vector: float = 0
    transcendental: float = 0
    cross_lane: float = 0
    loads: float = 0
    stores: float = 0
    fills: float = 0  # Loads of registers that were spilled.
    spills: float = 0  # Stores of registers that are needed again, to make room.
    scalar: float = 0
    waiting: float = 0  # Cycles in which no unit works.

    def __add__(self, other: Self) -> Self:
        return type(self)(**{unit: amount + vars(other)[unit] for unit, amount in vars(self).items()})

    def __mul__(self, factor: float) -> Self:
        return type(self)(**{unit: factor * amount for unit, amount in vars(self).items()})

    def busy_cycles(self, units: TpuUnits, fitted: FittedConstants) -> dict[str, float]:
        """The cycles for which each unit is busy, by the name that the unit has in a TPU's profiles."""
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
        """The cycles that all of the work takes. The busiest unit hides most of what the others do."""
        busy = self.busy_cycles(units, fitted).values()
        return max(busy) + fitted.unhidden_share * (sum(busy) - max(busy)) + self.waiting


@dataclass(frozen=True)
class UnitUsage:
    """The share of a kernel's cycles in which each unit is busy, and the share in which registers spill or fill."""

    shares: dict[str, float]
    spill_share: float

    @classmethod
    def of(cls, work: Work, cycles: float, units: TpuUnits, fitted: FittedConstants) -> "UnitUsage":
        """The usage when `work` is done in `cycles`."""
        shares = {unit: round(busy / cycles, 3) for unit, busy in work.busy_cycles(units, fitted).items()}
        spill_cycles = max(work.spills / units.stores, work.fills / units.loads)
        return cls(shares, round(spill_cycles / cycles, 3))

    @property
    def busiest_unit(self) -> str:
        return max(self.shares, key=lambda unit: self.shares[unit])
