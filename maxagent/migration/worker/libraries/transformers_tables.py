"""What transformers keeps in tables for all its models, written out for those that were selected."""

import importlib
import re
from collections.abc import Collection
from typing import Any

from maxagent.migration.protocol import plumbing

_AUTO_MODELS = "transformers.models.auto.modeling_auto"
_STEPS = {
    "MergeModulelist": lambda step: ("stack", step.dim),
    "Concatenate": lambda step: ("concatenate", step.dim),
    "Chunk": lambda step: ("split", step.dim),
    "Transpose": lambda step: None if step.check_dims else ("transpose", step.dim0, step.dim1),
}


def is_generated(module: str) -> bool:
    return module == _AUTO_MODELS


def auto_models(names: Collection[str], classes: Collection[str]) -> str:
    """The source of `AutoModel` and its like, which choose among `classes`."""
    lines = [f"from {plumbing.NAMESPACE} import AutoModelClass", ""]
    for name in sorted(names):
        mapping = getattr(getattr(importlib.import_module(_AUTO_MODELS), name), "_model_mapping", None)
        choices = {
            model_type: cls
            for model_type, listed in getattr(mapping, "_model_mapping", {}).items()
            for cls in reversed([listed] if isinstance(listed, str) else listed)
            if cls in classes
        }
        lines.append(f"{name} = AutoModelClass({choices!r})")
    return "\n".join(lines) + "\n"


def checkpoint_conversions(classes: Collection[type]) -> list[str]:
    """Statements that tell the support library how published checkpoints differ from these classes."""
    try:
        conversions_of = importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping
    except (ImportError, AttributeError):
        return []
    keys = {key for cls in classes for key in (cls.__name__, getattr(cls, "model_type", None)) if key}
    lines = []
    for key in (*sorted(keys), "legacy"):
        if rows := [row for row in map(_as_row, conversions_of(key) or ()) if row]:
            lines += [f"CHECKPOINT_CONVERSIONS[{key!r}] = [", *(f"    {row!r}," for row in rows), "]"]
    return [f"from {plumbing.NAMESPACE} import CHECKPOINT_CONVERSIONS", "", *lines]


def _as_row(conversion: Any) -> tuple[list[str], list[str], list[Any]] | None:
    """None if it has a step that the support library lacks. Loading then names the keys that do not fit."""
    steps = [_STEPS.get(type(one).__name__, lambda _: None)(one) for one in getattr(conversion, "operations", ())]
    patterns = [one.replace("*.", r".*\.") for one in conversion.source_patterns]
    patterns = [one + r"(?!\w)" * bool(re.search(r"[^\W_]$", one)) for one in patterns]
    return (patterns, list(conversion.target_patterns), steps) if all(steps) else None
