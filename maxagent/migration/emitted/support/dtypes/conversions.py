"""Conversions whose target is known only when they run."""

from typing import Any

import numpy as np


def to(array: Any, *targets: Any) -> Any:
    """Each target is a dtype, an array to take one from, or a device or None, which change nothing."""
    for target in targets:
        if isinstance(target, type | np.dtype):
            array = array.astype(target)
        elif hasattr(target, "dtype"):
            array = array.astype(target.dtype)
    return array
