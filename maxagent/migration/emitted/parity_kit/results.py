"""What a call leaves behind, and which dtypes may stand for PyTorch's."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from maxagent.migration.emitted.parity_kit.trees import IsArray, leaves

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def dtypes_agree(in_torch: str, in_jax: str) -> bool:
    """JAX's defaults are 32 bits wide. Every other dtype must be the same."""
    return in_jax in (in_torch, _NARROWED.get(in_torch))


def attribute_leaves(model: Any, paths: Iterable[str], is_array: IsArray) -> Iterator[tuple[str, Any]]:
    """The arrays, numbers and Nones at each path, such as `decoder.loss`. Strings often name a device or a dtype."""
    modules = dict(model.named_modules())
    for path in paths:
        owner, _, name = path.rpartition(".")
        for label, leaf in leaves(getattr(modules.get(owner), name, None), is_array, f"attribute {path}"):
            if not isinstance(leaf, np.ndarray) or leaf.size or label.endswith("=None"):
                yield label, leaf
