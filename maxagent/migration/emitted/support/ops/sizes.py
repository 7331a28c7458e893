"""Sizes that may be given once for all axes."""

from collections.abc import Iterable
from typing import Any


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """`value` as a tuple with an entry for each of `rank` axes. A single entry is repeated."""
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    return values * rank if len(values) == 1 else values
