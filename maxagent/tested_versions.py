"""The releases that maxagent is tested with, of the libraries whose internals it depends on.

Even a patch release of JAX changes its jaxprs and private modules, and Flax follows JAX closely, so the two are tested
in pairs. A test holds `pyproject.toml` and the lock file to these tables.
"""

import importlib.metadata
import sys
from typing import NamedTuple


class JaxRelease(NamedTuple):
    """A release of JAX and jaxlib, the Flax that works with it, and the oldest Python that both run on."""

    jax: str
    flax: str
    oldest_python: tuple[int, int]

    def versions(self) -> dict[str, str]:
        return {"jax": self.jax, "jaxlib": self.jax, "flax": self.flax}


# The newest comes first. No release of Flax can be imported with JAX 0.12.2.
JAX_RELEASES = JaxRelease("0.12.1", "0.12.12", (3, 12)), JaxRelease("0.10.2", "0.12.8", (3, 11))
TORCH_RANGE = ">=2.6,<2.15"
REQUIREMENTS_FILE = "requirements-jax.txt"


def release_for(installed_jax: str | None, python: tuple[int, int]) -> JaxRelease:
    """The tested release that is installed, or else the newest that this Python can run."""
    possible = [release for release in JAX_RELEASES if release.oldest_python <= python]
    public = (installed_jax or "").partition("+")[0]  # A vendor's build of the same release will do.
    return next((release for release in possible if release.jax == public), possible[0])


def tested_versions(installed_jax: str | None, python: tuple[int, int]) -> dict[str, str]:
    """The release that each package should have, beside that JAX and on that Python."""
    return release_for(installed_jax, python).versions() | {"flydsl": "0.5.0", "ray": "2.61.0"}


_INSTALLED_JAX = next((jax.version for jax in importlib.metadata.distributions(name="jax")), None)
TESTED_VERSIONS = tested_versions(_INSTALLED_JAX, sys.version_info[:2])


def requirements_text(packages: list[str]) -> str:
    """The content of a `REQUIREMENTS_FILE`, with each of the `TESTED_VERSIONS` held to its release."""
    lines = (f"{name}=={TESTED_VERSIONS[name]}" if name in TESTED_VERSIONS else name for name in sorted(packages))
    return "".join(f"{line}\n" for line in lines)
