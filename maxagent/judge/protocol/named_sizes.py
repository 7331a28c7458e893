"""The sizes that a workload or kernel file names: its whole-number constants, and those in its `CONFIG`.

The children for JAX and for FlyDSL both set them to a request's `sizes`, so that one shape means the same to all.
"""

import contextlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from maxagent.judge.protocol.task import Sizes


class _Slot(NamedTuple):
    """Where a size is kept: under `key` in the module's globals or in its `CONFIG`."""

    holder: dict[str, Any]
    key: str


def _slots(module: ModuleType) -> dict[str, _Slot]:
    slots = {name: _Slot(vars(module), name) for name in vars(module)}
    if isinstance(config := getattr(module, "CONFIG", None), dict):
        slots |= {f"CONFIG[{key}]": _Slot(config, key) for key in config}
    return {name: slot for name, slot in slots.items() if type(slot.holder[slot.key]) is int}


def named_sizes(module: ModuleType) -> dict[str, int]:
    """The value of each size, by a name such as `BATCH` or `CONFIG[seq]`."""
    return {name: slot.holder[slot.key] for name, slot in _slots(module).items()}


@contextlib.contextmanager
def resized(module: ModuleType, sizes: Sizes, full: Mapping[str, int]) -> Iterator[None]:
    """Set a module's sizes for a while.

    A size is set only where the module has the workload's name with its `full` value. So a kernel's copy of a
    workload's constant follows too, and a constant of its own that has the same name does not.
    """
    current = named_sizes(module)
    shared = {name: slot for name, slot in _slots(module).items() if name in sizes and current[name] == full[name]}
    for name, slot in shared.items():
        slot.holder[slot.key] = sizes[name]
    try:
        yield
    finally:
        for name, slot in shared.items():
            slot.holder[slot.key] = full[name]
