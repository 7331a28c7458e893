"""Running the judge's children. A reference that fails is bad input; a candidate that fails has its verdict."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge.result import Rejected
from maxagent.kernels.workload import Workload

_REFERENCE_LIMITS_SECONDS = 600


def run_reference(
    workload: Workload,
    entry: str,
    arguments: Mapping[str, Any],
    folder: Path,
    environment: Mapping[str, str] | None = None,
    readable: tuple[Path, ...] = (),
) -> Any:
    limits = sandbox.Limits(seconds=_REFERENCE_LIMITS_SECONDS)
    outcome = sandbox.run(sandbox.Job(entry, arguments, folder, readable, environment or {}, limits))
    if outcome.status == "raised":
        raise InputError(f"The workload {workload.name} failed: {outcome.problem}. Fix it and run again.")
    if outcome.status != "ok":
        raise InputError(f"The workload {workload.name} {outcome.problem}. Try smaller inputs.")
    return outcome.result


class Attempt:
    """One candidate's scratch space, and the time limit that all its children share."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def new_folder(self, name: str) -> Path:
        folder = self._folder / name
        folder.mkdir()
        return folder

    def run(
        self,
        entry: str,
        arguments: Mapping[str, Any],
        folder: Path,
        *,
        readable: tuple[Path, ...] = (),
        environment: Mapping[str, str] | None = None,
    ) -> Any:
        limits = sandbox.Limits(seconds=self._deadline - time.monotonic())
        outcome = sandbox.run(sandbox.Job(entry, arguments, folder, readable, environment or {}, limits))
        during = f" during {outcome.stage}" if outcome.stage else ""
        if outcome.status == "timeout":
            raise Rejected("timeout", f"ran past the time limit of {self._timeout:g} s{during}")
        if outcome.status == "raised":
            raise Rejected("crashed", f"stopped{during}: {outcome.problem}")
        if outcome.status != "ok":
            raise Rejected("crashed", f"{outcome.problem}{during}")
        if not isinstance(outcome.result, dict):
            raise Rejected("crashed", f"left a garbled report{during}")
        if "rejected" in outcome.result:
            # A child may have run the candidate's code, so it can claim any verdict but the good one.
            verdict = outcome.result["rejected"]
            allowed = verdict in ("wrong", "invalid", "unverified")
            raise Rejected(verdict if allowed else "crashed", str(outcome.result.get("reason")))
        return outcome.result
