"""The lists, dicts and plain objects in a model's attributes, which NNX shares between its copies of the model."""

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any

from maxagent.migration.emitted.parity_kit import trees


@dataclass(frozen=True)
class _Snapshot:
    """A container that lies in the attribute at `path`, and a shallow copy of it."""

    path: str
    live: Any
    saved: Any

    def has_changed(self) -> bool:
        return list(map(id, _contents(self.live))) != list(map(id, _contents(self.saved)))

    def restore(self) -> None:
        self.live.clear()
        if isinstance(self.live, dict):
            self.live.update(self.saved)
        else:
            self.live.extend(self.saved)


class PythonState:
    """What a model's containers hold now. Under jit a change to one happens while tracing, and never again."""

    def __init__(self, model: Any) -> None:
        self._snapshots: dict[int, _Snapshot] = {}  # By the container's identity.
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if not name.startswith("_pytree__"):  # NNX's own bookkeeping.
                    self._save(f"{path}.{name}".lstrip("."), value)

    def changed(self) -> set[str]:
        """The paths of the attributes whose containers have been written to."""
        return {snapshot.path for snapshot in self._snapshots.values() if snapshot.has_changed()}

    def restore(self) -> None:
        """Undo those writes."""
        for snapshot in self._snapshots.values():
            if snapshot.has_changed():
                snapshot.restore()

    def _save(self, path: str, value: Any) -> None:
        if trees.is_plain_object(value):
            value = vars(value)
        if id(value) in self._snapshots or not isinstance(value, list | dict | deque | tuple):
            return
        if not isinstance(value, tuple):
            self._snapshots[id(value)] = _Snapshot(path, value, copy.copy(value))
        for item in _contents(value):
            self._save(path, item)


def _contents(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)
