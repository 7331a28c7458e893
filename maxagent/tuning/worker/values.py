"""Writing the values that a kernel is configured with as code."""

import dataclasses
import enum
import sys
from typing import Any

from maxagent.tuning.protocol import Code


def is_unset(value: Any) -> bool:
    """Whether a default may ask the function to choose, as None, 0 and -1 do."""
    return value is None or (type(value) is int and value < 1)


class _CannotWrite(Exception):
    """A value is no literal, and no plain configuration."""


def as_code(value: Any) -> Code | None:
    modules: dict[str, str] = {}
    try:
        return Code(code=_code(value, modules), modules=modules)
    except _CannotWrite:
        return None


def _code(value: Any, modules: dict[str, str]) -> str:
    """Code that makes a value again. `modules` gets the module of each class that it names."""
    if isinstance(value, enum.Enum):
        return f"{_class_name(type(value), modules)}.{value.name}"
    if value is None or type(value) in (int, bool, str) or (type(value) is float and abs(value) < float("inf")):
        return repr(value)
    if type(value) in (tuple, list):
        parts = ", ".join(_code(part, modules) for part in value)
        return f"[{parts}]" if type(value) is list else f"({parts}{',' if len(value) == 1 else ''})"
    if type(value) is dict:
        return "{" + ", ".join(f"{_code(key, modules)}: {_code(part, modules)}" for key, part in value.items()) + "}"
    fields = []
    for name, (part, default) in _fields(value).items():
        try:
            if part is not None or default is not None:
                fields.append(f"{name}={_code(part, modules)}")
        except _CannotWrite:
            if part is not default:
                raise
    return f"{_class_name(type(value), modules)}({', '.join(fields)})"


def _fields(value: Any) -> dict[str, tuple[Any, Any]]:
    """The value and the default of each field of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field for field in dataclasses.fields(value) if field.init]
        return {field.name: (getattr(value, field.name), field.default) for field in fields}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        defaults = getattr(value, "_field_defaults", {})
        return {name: (part, defaults.get(name, dataclasses.MISSING)) for name, part in value._asdict().items()}
    raise _CannotWrite


def _class_name(kind: type, modules: dict[str, str]) -> str:
    outermost = kind.__qualname__.partition(".")[0]
    is_importable = "<" not in kind.__qualname__ and hasattr(sys.modules.get(kind.__module__), outermost)
    if not is_importable or modules.setdefault(outermost, kind.__module__) != kind.__module__:
        raise _CannotWrite
    return kind.__qualname__
