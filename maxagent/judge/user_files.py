"""Refusing a user's kernel or workload up front if it is in the wrong language, with the command that would help."""

from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge.languages import language_of
from maxagent.judge.targets.base import Target
from maxagent.kernels.workload import Workload
from maxagent.source_files import read_source


def read_kernel(path: Path, target: Target) -> str:
    """The source of a kernel file, unless it is in a language that `target` cannot run."""
    source = read_source(path, "kernel")
    language = language_of(source)
    if language in (None, target.language):
        return source
    port = f"`maxagent kernel port {path} --target {target.name}`"
    if language == "JAX":
        fix = f"Give --target cpu, a TPU or an NVIDIA GPU, or have a model rewrite it with {port}"
    elif language == "FlyDSL":
        fix = "Give --target mi300x or mi355x"
    else:
        fix = f"Have a model rewrite it with {port}"
    raise InputError(f"{path} is written in {language}, and {target.name} takes {target.language} kernels. {fix}.")


def require_jax_reference(workload: Workload) -> None:
    """Raise `InputError` if a workload is written in another language than JAX."""
    if (language := language_of(workload.source)) not in (None, "JAX"):
        command = "write" if language == "PyTorch" else "port"
        raise InputError(
            f"The workload {workload.name} is written in {language}, and a workload is in JAX on every target. "
            f"Rewrite it, or start from it with `maxagent kernel {command} {workload.name}`."
        )
