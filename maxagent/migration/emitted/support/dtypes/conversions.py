"""Conversions whose target is known only when they run."""

from typing import Any

import jax
import numpy as np


def to(array: Any, *targets: Any) -> Any:
    """`array` cast to each target's dtype. A target is a dtype or an array; a device or None changes nothing."""
    for target in targets:
        if isinstance(target, type | np.dtype):
            array = array.astype(target)
        elif hasattr(target, "dtype"):
            array = array.astype(target.dtype)
    return array


def truth(answer: jax.Array) -> Any:
    """A Python bool, as PyTorch's `equal` and `allclose` give. Under jit it has to stay an array."""
    return answer if isinstance(answer, jax.core.Tracer) else bool(answer)
