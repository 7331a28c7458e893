"""The versions of the tools that a verdict depends on."""

import contextlib
import importlib.metadata
import platform

from maxagent import __version__


def tool_versions(packages: tuple[str, ...] = ("jax", "jaxlib", "libtpu", "numpy")) -> dict[str, str]:
    """Packages that are not installed are left out."""
    versions = {"maxagent": __version__, "python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
