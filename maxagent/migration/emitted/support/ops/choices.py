"""Options that take one of a few names."""

from collections.abc import Mapping
from typing import Any


def _chosen(option: str, name: Any, choices: Mapping[str, Any]) -> Any:
    """What `name` stands for among the `choices` of this option. Any other name is refused with the valid ones."""
    if name not in choices:
        raise ValueError(f"{option} is {name!r}. Use one of {', '.join(map(repr, choices))}.")
    return choices[name]
