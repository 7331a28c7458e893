"""A `pyproject.toml` whose dependencies follow the migration."""

import re
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

PYPROJECT_FILE = "pyproject.toml"
PYTORCH_PACKAGES = ("torch", "torchaudio", "torchvision")


def with_requirements(pyproject: str, needed: Sequence[str], unused: Collection[str]) -> str:
    """Add the `needed` requirements, such as `jax==0.10.2`, and remove the `unused` packages. Comments stay.

    A file that does not parse, or that does not list its dependencies itself, is returned as it is.
    """
    try:
        document: Any = tomlkit.parse(pyproject)
    except TOMLKitError:
        return pyproject
    pinned = {_name_of(requirement) for requirement in needed if "==" in requirement}
    replaced = {*unused, *pinned}
    if isinstance(listed := _entry(document, "project", "dependencies"), list):
        for index in reversed(range(len(listed))):
            if _name_of(listed[index]) in replaced:
                del listed[index]
        present = set(map(_name_of, listed))
        for requirement in needed:
            if _name_of(requirement) not in present:
                listed.append(requirement)
    elif isinstance(table := _entry(document, "tool", "poetry", "dependencies"), MutableMapping):
        for name in [name for name in table if _name_of(name) in replaced]:
            del table[name]
        present = set(map(_name_of, table))
        for name, _, version in (requirement.partition("==") for requirement in needed):
            if _name_of(name) not in present:
                table[name] = version or "*"
    return tomlkit.dumps(document)


def _entry(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, MutableMapping) else None
    return table


def _name_of(requirement: str) -> str:
    """The package's name, normalised as pip does."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", str(requirement).strip())[0]).lower()
