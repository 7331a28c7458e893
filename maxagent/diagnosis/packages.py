"""Whether the installed packages belong together, and the one command that makes them."""

import importlib.util
import shlex
import sys
from collections.abc import Collection, Mapping

from packaging.specifiers import SpecifierSet

from maxagent.diagnosis.findings import DoctorFinding
from maxagent.tested_versions import TORCH_RANGE, tested_versions

_REQUIRED = "jax", "jaxlib", "flax", "optax", "torch", "libcst", "ray", "langgraph", "sqlite-utils"
_CUDA_EXTRAS = {f"jax-cuda{number}-{part}": f"cuda{number}" for number in (12, 13) for part in ("plugin", "pjrt")}
# For each plugin, the extra of JAX's that installs the release of it that fits.
_JAX_EXTRAS = _CUDA_EXTRAS | {"libtpu": "tpu"}
INSPECTED = *_REQUIRED, "flydsl", *_JAX_EXTRAS
JAX_PACKAGES = "jax", "jaxlib", "flax"


class Packages:
    """The versions of those of `INSPECTED` that are installed, held against the tested ones."""

    def __init__(self, installed: Mapping[str, str], python: tuple[int, int]) -> None:
        self._installed = installed
        tested = tested_versions(installed.get("jax"), python)
        tested |= dict.fromkeys(_CUDA_EXTRAS, tested["jax"])
        self._wanted = {name: f"=={version}" for name, version in tested.items()} | {"torch": TORCH_RANGE}

    def findings(self) -> list[DoctorFinding]:
        absent = [name for name in _REQUIRED if name not in self._installed]
        present = list(map(self._check, self._installed))
        return present + [DoctorFinding(name, "problem", "not installed") for name in absent]

    def _check(self, name: str) -> DoctorFinding:
        version, wanted = self._installed[name], self._wanted.get(name, "")
        if SpecifierSet(wanted).contains(version, prereleases=True):
            return DoctorFinding(name, "ok", version)
        return DoctorFinding(name, "warning", f"{version} is untested and may fail; it should be {wanted.lstrip('=')}")

    def fix(self, failing: Collection[Collection[str]] = ()) -> str | None:
        """The command that installs the tested versions, given the suspects for each library that did not start."""
        unfit = {finding.name for finding in self.findings() if finding.status != "ok"}
        if unfit & {*JAX_PACKAGES, *_CUDA_EXTRAS}:  # Alone, a change to one could make the installer move another.
            unfit = (unfit | set(JAX_PACKAGES)) - set(_CUDA_EXTRAS)
        # If no version explains a failure, the package's files or its own dependencies are at fault.
        damaged = {name for suspects in failing if unfit.isdisjoint(suspects) for name in suspects}
        commands = [self._install(unfit)] if unfit else []
        if damaged:
            commands.append(self._install(damaged, "--force-reinstall"))
        return " && ".join(commands) or None

    def _install(self, names: set[str], *options: str) -> str:
        has_pip = importlib.util.find_spec("pip") is not None  # An environment that uv made has none.
        installer = (
            [sys.executable, "-m", "pip", "install"]
            if has_pip
            else ["uv", "pip", "install", "--python", sys.executable]
        )
        return shlex.join([*installer, *options, *map(self._requirement, sorted(names))])

    def _requirement(self, name: str) -> str:
        extras = sorted({extra for plugin, extra in _JAX_EXTRAS.items() if plugin in self._installed})
        suffix = f"[{','.join(extras)}]" if name == "jax" and extras else ""
        return f"{name}{suffix}{self._wanted.get(name, '')}"
