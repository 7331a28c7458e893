"""The versions of the tools that a verdict depends on."""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

from maxagent import __version__


def tool_versions(packages: tuple[str, ...] = ("jax", "jaxlib", "libtpu", "flydsl", "numpy")) -> dict[str, str]:
    """Packages that are not installed are left out."""
    versions = {"maxagent": __version__, "python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@functools.cache
def judge_fingerprint() -> str:
    """Changes with any tool's version, and with the judge's own code, which in a checkout changes between versions."""
    digest = hashlib.sha256(repr(tool_versions()).encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
