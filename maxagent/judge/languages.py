"""Whether a file is written for a target's toolchain, as far as its imports show."""

import ast
from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge.targets.base import Target
from maxagent.kernels.workload import Workload
from maxagent.source_files import parse_source, read_source

# The first that a file imports names its language, since FlyDSL and Triton kernels also import PyTorch.
_LANGUAGES = {"flydsl": "FlyDSL", "triton": "Triton", "jax": "JAX", "torch": "PyTorch"}


def language_of(source: str) -> str | None:
    try:
        nodes = list(ast.walk(parse_source(source)))
    except SyntaxError:
        return None
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.partition(".")[0] for module in modules}
    return next((language for package, language in _LANGUAGES.items() if package in packages), None)


def read_kernel(path: Path, target: Target) -> str:
    """The source of a kernel file, unless it is in a language that `target` cannot run."""
    source = read_source(path, "kernel")
    language, wanted = language_of(source), "JAX" if target.takes_jax else "FlyDSL"
    if language in (None, wanted):
        return source
    port = f"`maxagent kernel port {path} --target {target.name}`"
    if language == "JAX":
        fix = f"Give --target cpu, a TPU or an NVIDIA GPU, or have a model rewrite it with {port}"
    elif language == "FlyDSL":
        fix = "Give --target mi300x or mi355x"
    else:
        fix = f"Have a model rewrite it with {port}"
    raise InputError(f"{path} is written in {language}, and {target.name} takes {wanted} kernels. {fix}.")


def require_jax_reference(workload: Workload) -> None:
    if (language := language_of(workload.source)) not in (None, "JAX"):
        command = "write" if language == "PyTorch" else "port"
        raise InputError(
            f"The workload {workload.name} is written in {language}, and a workload is in JAX on every target. "
            f"Rewrite it, or start from it with `maxagent kernel {command} {workload.name}`."
        )
