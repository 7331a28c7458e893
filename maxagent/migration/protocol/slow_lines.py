"""The lines of migrated code that JAX runs slowly."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, order=True)
class SlowLine:
    """A line of a migrated file that makes JAX compile again and again, or that jit cannot trace."""

    file: str
    line: int
    kind: Literal["recompiles", "eager"]
    cause: str
