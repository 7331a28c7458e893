"""The lists, dicts and plain objects in a model's attributes, which NNX shares between its copies of the model."""

import copy
from collections import deque
from typing import Any

from maxagent.migration.emitted.parity_kit import trees


class PythonState:
    """Their contents as they are now. Under jit a change to one happens while tracing, and never again."""

    def __init__(self, model: Any) -> None:
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if not name.startswith("_pytree__"):
                    self._save(f"{path}.{name}".lstrip("."), value)

    def _save(self, path: str, value: Any) -> None:
        if trees.is_plain_object(value):
            value = vars(value)
        if id(value) in self._saved or not isinstance(value, list | dict | deque | tuple):
            return
        if not isinstance(value, tuple):
            self._saved[id(value)] = path, value, copy.copy(value)
        for item in _contents(value):
            self._save(path, item)

    def changed(self) -> set[str]:
        """The paths of the attributes whose containers have been written to."""
        return {path for path, live, saved in self._saved.values() if _differ(live, saved)}

    def restore(self) -> None:
        for _, live, saved in self._saved.values():
            if _differ(live, saved):
                live.clear()
                (live.update if isinstance(live, dict) else live.extend)(saved)


def _contents(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _differ(live: Any, saved: Any) -> bool:
    return list(map(id, _contents(live))) != list(map(id, _contents(saved)))
