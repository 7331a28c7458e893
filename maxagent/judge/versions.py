"""The versions of the tools that a verdict depends on. They are read from metadata, so no tool is imported."""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

from maxagent import __version__

# A verdict also depends on the peaks, the gradient wrappers and the knobs in `kernels`, and on how children are run.
_JUDGING_PARTS = "judge", "kernels", "sandbox"


def tool_versions(packages: tuple[str, ...] = ("jax", "jaxlib", "libtpu", "flydsl", "numpy")) -> dict[str, str]:
    """The versions of maxagent, of Python, and of those `packages` that are installed."""
    versions = {"maxagent": __version__, "python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@functools.cache
def judge_fingerprint() -> str:
    """A hash of the tools' versions and of the judge's own code, which in a checkout changes between versions."""
    digest = hashlib.sha256(repr(tool_versions()).encode())
    package = Path(__file__).parents[1]
    for part in _JUDGING_PARTS:
        for file in sorted((package / part).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
