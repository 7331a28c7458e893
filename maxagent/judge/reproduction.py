"""The command that judges a stored candidate again."""

import contextlib
import shlex
from collections.abc import Mapping

from maxagent.kernels.workload import Workload, built_in_workloads
from maxagent.runs import Candidate, KernelRun
from maxagent.runs.store import write_source_file
from maxagent.source_files import encode_source

_WORKLOAD_COPY = "workload.py"


def check_command(run: KernelRun, candidate: Candidate) -> str:
    """The `maxagent check` command for a candidate in the store.

    A user's workload may have changed or moved since, so the run's own copy is written beside the candidate.
    """
    workload = Workload(**run.settings["workload"])
    is_built_in = workload.name in built_in_workloads()
    copy = candidate.path.with_name(_WORKLOAD_COPY)
    with contextlib.suppress(OSError):  # The store may be on a disk that cannot be written.
        write_source_file(candidate)
        if not is_built_in and not copy.exists():
            copy.write_bytes(encode_source(workload.source))
    return _command(run, workload.name if is_built_in else str(copy), str(candidate.path), workload.shape)


def check_command_in_export(run: KernelRun) -> str:
    """The `maxagent check` command to run in an export's folder, whose reference has the shape written into it."""
    workload = Workload(**run.settings["workload"])
    if workload.name in built_in_workloads():
        return _command(run, workload.name, "evolved.py", workload.shape)
    return _command(run, "reference.py", "evolved.py", {})


def _command(run: KernelRun, reference: str, kernel: str, shape: Mapping[str, int]) -> str:
    workload = Workload(**run.settings["workload"])
    words = ["maxagent", "check", reference, kernel, "--target", run.target]
    if shape:
        words += ["--shape", ",".join(f"{name}={size}" for name, size in shape.items())]
    if workload.dtype:
        words += ["--dtype", workload.dtype]
    if workload.grad:
        words.append("--grad")
    return shlex.join([*words, "--no-cache"])
