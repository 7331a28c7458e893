"""Reading a user's kernel. A file in the wrong language is refused up front, with the command that would help."""

from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge.languages import language_of
from maxagent.judge.targets.base import Target
from maxagent.kernels.functions.calls import names_function, parse_call
from maxagent.kernels.functions.sources import Invocation, kernel_source
from maxagent.kernels.imports.search import with_imports
from maxagent.kernels.workload import Workload
from maxagent.source_files import read_source


def read_kernel(path: Path, target: Target) -> str:
    """The source of a kernel file with the record of its imports, unless `target` cannot run its language."""
    if names_function(path):
        raise InputError(f"{path} is a function, and a file is needed here. To tune it, use `maxagent tune`.")
    source = read_source(path, "kernel")
    language = language_of(source)
    if language in (None, target.language):
        return with_imports(source, path)
    port = f"`maxagent kernel port {path} --target {target.name}`"
    if language == "JAX":
        fix = f"Give --target cpu, a TPU or an NVIDIA GPU, or have a model rewrite it with {port}"
    elif language == "FlyDSL":
        fix = "Give --target mi300x or mi355x"
    else:
        fix = f"Have a model rewrite it with {port}"
    raise InputError(f"{path} is written in {language}, and {target.name} takes {target.language} kernels. {fix}.")


def function_kernel(kernel: str | Path, workload_name: str | Path, workload: Workload, target: Target) -> str:
    """The source of a kernel that calls a function as the workload calls its reference."""
    if target.language != "JAX":
        raise InputError(f"A kernel for {target.name} is a {target.language} file. Give one that defines `workload`.")
    is_call = names_function(workload_name)
    invocation = Invocation.of_example(parse_call(workload_name)) if is_call else Invocation.of_file(workload.source)
    call = parse_call(kernel)
    return kernel_source(call, invocation.adapted_to(call))


def require_jax_reference(workload: Workload) -> None:
    """Raise `InputError` if a workload is written in another language than JAX."""
    if (language := language_of(workload.source)) not in (None, "JAX"):
        command = "write" if language == "PyTorch" else "port"
        raise InputError(
            f"The workload {workload.name} is written in {language}, and a workload is in JAX on every target. "
            f"Rewrite it, or start from it with `maxagent kernel {command} {workload.name}`."
        )
