"""How thoroughly a kernel is to be judged, and how long a check at the full shape may take."""

from dataclasses import dataclass
from typing import Literal

FULL_SHAPE_SECONDS = 600.0  # What a check at the full shape may take, by our estimate, beyond the time limit.
QUICK_SECONDS = 15.0  # What it may take when it is wanted only "if quick".

# Whether a kernel that has passed at a reduced shape is checked at the full one too.
FullShape = bool | Literal["if quick"]


@dataclass(frozen=True)
class CheckOptions:
    """The options of `Judge.evaluate` on which a verdict depends."""

    checks_outputs: bool = True
    full_shape: FullShape = False
    full_shape_seconds: float = FULL_SHAPE_SECONDS
    with_baseline: bool = True

    @property
    def wants_full_shape(self) -> bool:
        """Whether the full shape was asked for, even if only where that is quick."""
        return bool(self.full_shape)

    @property
    def insists_on_full_shape(self) -> bool:
        return self.full_shape is True

    @property
    def seconds_for_wanted_full_shape(self) -> float:
        """What a check at the full shape may take if it was asked for, and the verdict does not need it."""
        return self.full_shape_seconds if self.insists_on_full_shape else QUICK_SECONDS
