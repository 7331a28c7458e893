"""The sizes that a workload or kernel file names: its whole-number constants, and those in its `CONFIG`."""

import contextlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from maxagent.judge.protocol.task import Sizes


def _places(module: ModuleType) -> dict[str, tuple[dict[str, Any], str]]:
    config = getattr(module, "CONFIG", None)
    places = {name: (vars(module), name) for name in vars(module)}
    places |= {f"CONFIG[{key}]": (config, key) for key in config} if isinstance(config, dict) else {}
    return {name: (holder, key) for name, (holder, key) in places.items() if type(holder[key]) is int}


def named_sizes(module: ModuleType) -> dict[str, int]:
    return {name: holder[key] for name, (holder, key) in _places(module).items()}


@contextlib.contextmanager
def resized(module: ModuleType, sizes: Sizes, full: Mapping[str, int]) -> Iterator[None]:
    """Only where the module has the workload's name with the workload's value, so a kernel's copy follows too."""
    places = _places(module)
    shared = {name: places[name] for name in sizes if name in places and named_sizes(module)[name] == full[name]}
    for name, (holder, key) in shared.items():
        holder[key] = sizes[name]
    try:
        yield
    finally:
        for name, (holder, key) in shared.items():
            holder[key] = full[name]
