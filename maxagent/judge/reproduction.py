"""The command that judges a stored candidate again."""

import contextlib
import shlex

from maxagent.kernels.workload import Workload, built_in_workloads
from maxagent.runs import Candidate, Run
from maxagent.runs.store import write_source_file
from maxagent.source_files import encode_source

_WORKLOAD_COPY = "workload.py"


def check_command(run: Run, candidate: Candidate) -> str:
    """A user's workload may have changed or moved since, so the run's own copy is written beside the candidate."""
    workload = Workload(**run.settings["workload"])
    is_built_in, copy = workload.name in built_in_workloads(), candidate.path.with_name(_WORKLOAD_COPY)
    with contextlib.suppress(OSError):  # The store may be on a disk that cannot be written.
        write_source_file(candidate)
        if not is_built_in and not copy.exists():
            copy.write_bytes(encode_source(workload.source))
    words = ["maxagent", "check", workload.name if is_built_in else str(copy), str(candidate.path)]
    words += ["--target", str(run.target)]
    words += ["--shape", ",".join(f"{name}={size}" for name, size in workload.shape.items())] * bool(workload.shape)
    words += ["--dtype", str(workload.dtype)] * bool(workload.dtype) + ["--grad"] * workload.grad
    return shlex.join([*words, "--no-cache"])
