"""What transformers keeps in tables for all its models, written out for those that were selected."""

import importlib
import re
from collections.abc import Collection
from typing import Any

from maxagent.migration.protocol import plumbing

_AUTO_MODELS = "transformers.models.auto.modeling_auto"


def is_generated(module: str) -> bool:
    """Whether the excerpt of a module is written by `auto_models`, and not cut from its source."""
    return module == _AUTO_MODELS


def auto_models(names: Collection[str], classes: Collection[str]) -> str:
    """The source of `AutoModel` and its like, which choose among `classes`."""
    lines = [f"from {plumbing.NAMESPACE} import AutoModelClass", ""]
    for name in sorted(names):
        lines.append(f"{name} = AutoModelClass({_choices(name, classes)!r})")
    return "\n".join(lines) + "\n"


def auto_models_for(built: Collection[tuple[str, str]]) -> list[tuple[str, str]]:
    """`AutoModel` and those of its like that can give one of the `built` classes, each by its module and name."""
    classes = {name for module, name in built if module.startswith("transformers.")}
    names = vars(importlib.import_module(_AUTO_MODELS)) if classes else ()
    return [(_AUTO_MODELS, name) for name in names if name.startswith("AutoModel") and _choices(name, classes)]


def _choices(auto_model: str, classes: Collection[str]) -> dict[str, str]:
    """For each model type, the one of `classes` that this `AutoModel` gives."""
    mapping = getattr(getattr(importlib.import_module(_AUTO_MODELS), auto_model), "_model_mapping", None)
    return {
        model_type: cls
        for model_type, listed in getattr(mapping, "_model_mapping", {}).items()
        for cls in reversed([listed] if isinstance(listed, str) else listed)
        if cls in classes
    }


def checkpoint_conversions(classes: Collection[type]) -> list[str]:
    """Statements that tell the support library how published checkpoints differ from these classes."""
    try:
        conversions_of = importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping
    except (ImportError, AttributeError):
        return []
    keys = {key for cls in classes for key in (cls.__name__, getattr(cls, "model_type", None)) if key}
    lines = []
    for key in (*sorted(keys), "legacy"):
        conversions = conversions_of(key) or []
        lines += _table_entry("CHECKPOINT_CONVERSIONS", key, [row for row in map(_as_row, conversions) if row])
        if key != "legacy":
            lines += _table_entry("REVERSE_CONVERSIONS", key, _reverse_rows(conversions))
    return [f"from {plumbing.NAMESPACE} import CHECKPOINT_CONVERSIONS, REVERSE_CONVERSIONS", "", *lines]


def language_codes(classes: Collection[type]) -> list[str]:
    """Statements that tell the support library the names of Whisper's languages, if one of the classes needs them."""
    mixins = (base for cls in classes for base in cls.__mro__ if base.__name__ == "WhisperGenerationMixin")
    if (mixin := next(mixins, None)) is None:
        return []
    codes = importlib.import_module(mixin.__module__).TO_LANGUAGE_CODE
    entries = [f"    {name!r}: {code!r}," for name, code in codes.items()]
    return [f"from {plumbing.NAMESPACE} import LANGUAGE_CODES", "", "LANGUAGE_CODES.update({", *entries, "})"]


def _table_entry(table: str, key: str, rows: list[Any]) -> list[str]:
    return [f"{table}[{key!r}] = [", *(f"    {row!r}," for row in rows), "]"] if rows else []


def _reverse_rows(conversions: list[Any]) -> list[Any]:
    """The rows that `save_pretrained` applies, in transformers' order. There are none unless all can be written."""
    undone = [conversion for conversion in reversed(conversions) if type(conversion).__name__ != "PrefixChange"]
    undone.sort(key=lambda conversion: not hasattr(conversion, "operations"))  # Renamings come last.
    try:
        rows = [_as_row(conversion.reverse_transform()) for conversion in undone]
    except (NotImplementedError, ValueError):
        return []
    return rows if all(rows) else []


def _as_row(conversion: Any) -> tuple[list[str], list[str], list[Any]] | None:
    """A conversion as the support library reads it: patterns of the stored keys, the model's keys, and the steps.

    It is None if the support library lacks a step. Loading then names the keys that do not fit.
    """
    operations = list(getattr(conversion, "operations", ()))
    if operations and type(operations[-1]).__name__ == "SplitModulelist" and operations[-1].dim == 0:
        operations.pop()  # The `*` in the new keys says as much.
    steps = [_as_step(operation) for operation in operations]
    patterns = [_as_regular_expression(pattern) for pattern in conversion.source_patterns]
    return (patterns, list(conversion.target_patterns), steps) if all(steps) else None


def _as_step(operation: Any) -> tuple[Any, ...] | None:
    """An operation as its name in the support library followed by its axes, or None if that lacks it."""
    match type(operation).__name__:
        case "MergeModulelist":
            return "stack", operation.dim
        case "Concatenate":
            return "concatenate", operation.dim
        case "Chunk":
            return "split", operation.dim
        case "Transpose" if not operation.check_dims:
            return "transpose", operation.dim0, operation.dim1
    return None


def _as_regular_expression(pattern: str) -> str:
    """transformers' `*` stands for any text, and a pattern must not match the start of a longer name."""
    expression = pattern.replace("*.", r".*\.")
    ends_in_a_name = re.search(r"[^\W_]$", expression)
    return expression + r"(?!\w)" if ends_in_a_name else expression
