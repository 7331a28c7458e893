"""Running the judge's children. A reference that fails is bad input; a candidate that fails has its verdict."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge.protocol.replies import MAX_REASON_LENGTH, Rejection
from maxagent.judge.protocol.result import Rejected

DEVICE_START_SECONDS = 120.0

_REFERENCE_SECONDS = 1800
_REFERENCE_SCRATCH_BYTES = 32 * 2**30
_REFERENCE_MEMORY_SHARE = 0.6  # More than a candidate's: it runs once, and at a higher precision too.

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


def run_reference(
    entry: sandbox.Entry[_Request, _Reply],
    request: _Request,
    folder: Path,
    *,
    workload_name: str,
    readable: tuple[Path, ...] = (),
    variants: int = 1,
) -> _Reply:
    """Run a child that imports the workload, in `folder`. The time limit is for each of the inputs' `variants`."""
    limits = sandbox.Limits(
        seconds=variants * _REFERENCE_SECONDS,
        memory_bytes=int(_REFERENCE_MEMORY_SHARE * psutil.virtual_memory().total),
        scratch_bytes=_REFERENCE_SCRATCH_BYTES,
    )
    outcome = sandbox.run(entry, request, sandbox.Job(folder, readable, limits=limits))
    if outcome.status == "raised":
        raise InputError(f"The workload {workload_name} failed: {outcome.problem}. Fix it and run again.")
    if outcome.status != "ok":
        raise InputError(f"The workload {workload_name} {outcome.problem}. Try smaller inputs.")
    return outcome.reply


class DeviceFault(Exception):
    """The device did not start. `Device.turn` tells the user."""


def require_started(outcome: sandbox.Outcome[Any]) -> None:
    """Raise `DeviceFault` if a child failed before its first stage, which it announces only once the device works."""
    if outcome.status != "ok" and not outcome.stage:
        raise DeviceFault(outcome.problem)


@dataclass(frozen=True)
class ChildOutput(Generic[_Reply]):
    """A child's reply, and the folder in which it wrote its files."""

    reply: _Reply
    folder: Path


class ChildRunner:
    """Runs the children that work on one kernel. They share a time limit, and each gets a folder inside `folder`."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.seconds_left = timeout
        self._folder = folder
        self._timeout = timeout
        self._children = 0

    def extend(self, seconds: float) -> None:
        """Raise the time limit."""
        self._timeout += seconds
        self.seconds_left += seconds

    def run(
        self,
        entry: sandbox.Entry[_Request, _Reply | Rejection],
        request: _Request,
        *,
        readable: tuple[Path, ...] = (),
        environment: Mapping[str, str] | None = None,
        drives_device: bool = False,
    ) -> ChildOutput[_Reply]:
        """Have a child answer the request. Raises `Rejected` if it rejects the kernel, crashes or runs too long."""
        self._children += 1
        folder = self._folder / str(self._children)
        folder.mkdir()
        start_seconds = max(DEVICE_START_SECONDS, self._timeout) if drives_device else None
        limits = sandbox.Limits(seconds=self.seconds_left, start_seconds=start_seconds)

        started = time.monotonic()
        outcome = sandbox.run(entry, request, sandbox.Job(folder, readable, environment or {}, limits, drives_device))
        self.seconds_left -= time.monotonic() - started

        if drives_device:
            require_started(outcome)
        if outcome.status != "ok":
            raise self._verdict_on_failure(outcome)
        reply = outcome.reply
        if isinstance(reply, Rejection):
            raise Rejected(reply.verdict, reply.reason, **reply.diagnosis)
        return ChildOutput(reply, folder)

    def _verdict_on_failure(self, outcome: sandbox.Outcome[Any]) -> Rejected:
        during = f" during {outcome.stage}" if outcome.stage else ""
        problem = outcome.problem[:MAX_REASON_LENGTH]  # A candidate may have written it.
        if outcome.status == "timeout":
            return Rejected("timeout", f"ran past the time limit of {self._timeout:g} s{during}")
        if outcome.status == "raised":
            return Rejected("crashed", f"stopped{during}: {problem}")
        return Rejected("crashed", f"{problem}{during}")
