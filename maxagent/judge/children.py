"""Running the judge's children. A reference that fails is bad input; a candidate that fails has its verdict."""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge.protocol.result import Rejected

_REFERENCE_SECONDS = 1800
_REFERENCE_SCRATCH_BYTES = 32 * 2**30
_REFERENCE_MEMORY_SHARE = 0.6  # More than a candidate's: it runs once, and at a higher precision too.
_PACKAGE = "maxagent.judge.worker.entries"
_PRELOAD = ("maxagent.judge.worker.preload",)
DEVICE_START_SECONDS = 120.0
DEVICE_BUSY_SECONDS = 1800.0  # For how long other jobs may hold a device before ours stops.
_LOCK_POLL_SECONDS = 0.02


class DeviceFault(Exception):
    """The device did not start. `Device.turn` tells the user."""


def run_reference(
    workload_name: str, entry: str, arguments: Mapping[str, Any], folder: Path, *readable: Path, variants: int = 1
) -> Any:
    """Each of the `variants` of the inputs has a time limit of its own."""
    memory = int(_REFERENCE_MEMORY_SHARE * psutil.virtual_memory().total)
    seconds = variants * _REFERENCE_SECONDS
    limits = sandbox.Limits(seconds=seconds, memory_bytes=memory, scratch_bytes=_REFERENCE_SCRATCH_BYTES)
    outcome = sandbox.run_named(
        sandbox.NamedJob(f"{_PACKAGE}.{entry}", arguments, folder, readable, limits=limits, preload=_PRELOAD)
    )
    if outcome.status == "raised":
        raise InputError(f"The workload {workload_name} failed: {outcome.problem}. Fix it and run again.")
    if outcome.status != "ok":
        raise InputError(f"The workload {workload_name} {outcome.problem}. Try smaller inputs.")
    return outcome.result


@contextlib.contextmanager
def locked(path: Path, seconds: float | None = None) -> Iterator[None]:
    """Against every other process on this machine, until the holder leaves or dies. It waits at most `seconds`."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_lock_file(path))
            if seconds is None:
                fcntl.flock(file, fcntl.LOCK_EX)
            elif not _lock_within(file, seconds):
                raise sandbox.Outage(
                    f"Another maxagent job has held {path} for {seconds / 60:g} minutes, and may be suspended. End it. "
                    "Then run the command again, or go on with `maxagent evolve --resume`."
                )
        except OSError as error:
            raise sandbox.Outage(f"Cannot lock {path} ({error.strerror}). Set TMPDIR to a local folder.") from None
        yield


def _lock_within(file: IO[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_LOCK_POLL_SECONDS)
    return False


def _lock_file(path: Path) -> IO[bytes]:
    """Open for writing, without which a network file system grants no exclusive lock. All users share the file."""
    with contextlib.suppress(FileExistsError), path.open("xb") as created:
        os.fchmod(created.fileno(), 0o666)
    try:
        return path.open("r+b")
    except PermissionError:  # Another user's, which a local disk still lets us lock.
        return path.open("rb")


def require_started(outcome: sandbox.Outcome) -> None:
    """A device's child announces no stage until the device works, so what went wrong before that is the machine's."""
    if outcome.status != "ok" and not outcome.stage:
        raise DeviceFault(outcome.problem)


def once(folder: Path, compute: Callable[[Path], Any]) -> Any:
    """What `compute` returns, as JSON, from the first of a job's workers to ask. It gets `folder`, empty."""
    answer = folder.with_suffix(".json")
    with locked(folder.with_suffix(".lock")):
        if not answer.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            (folder / answer.name).write_text(json.dumps(compute(folder)))
            (folder / answer.name).rename(answer)
        return json.loads(answer.read_text())


class ChildRunner:
    """One program's scratch space, and the time limit that its children share."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder = folder
        self._timeout = self.seconds_left = timeout
        self._children = 0

    def extend(self, seconds: float) -> None:
        self._timeout += seconds
        self.seconds_left += seconds

    def run(
        self,
        entry: str,
        arguments: Mapping[str, Any],
        *,
        readable: tuple[Path, ...] = (),
        environment: Mapping[str, str] | None = None,
        drives_device: bool = False,
        package: str = _PACKAGE + ".",
    ) -> tuple[dict[str, Any], Path]:
        """The child's result, and the folder that it wrote in. `entry` is in `package`, which has a `preload`."""
        self._children += 1
        folder = self._folder / str(self._children)
        folder.mkdir()
        start_seconds = max(DEVICE_START_SECONDS, self._timeout) if drives_device else None
        limits, start = sandbox.Limits(seconds=self.seconds_left, start_seconds=start_seconds), time.monotonic()
        # JAX reads its choice of platform when it is imported, so a device's child starts afresh.
        preload = () if drives_device else ("maxagent.judge.worker.flydsl_preload",) if "flydsl" in entry else _PRELOAD
        job = sandbox.NamedJob(
            f"{package}{entry}", arguments, folder, readable, environment or {}, limits, preload, drives_device
        )
        outcome = sandbox.run_named(job)
        self.seconds_left -= time.monotonic() - start
        if drives_device:
            require_started(outcome)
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
            raise _rejection(outcome.result)
        return outcome.result, folder


def _rejection(report: dict[str, Any]) -> Rejected:
    """A child may have run the candidate's code, so it can claim any verdict but the good one."""
    verdict, facts = report["rejected"], report.get("diagnosis")
    allowed = verdict in ("wrong", "invalid", "unverified")
    rejection = Rejected(verdict if allowed else "crashed", str(report.get("reason"))[:2000])
    if isinstance(facts, dict) and len(json.dumps(facts)) < 4000:
        rejection.diagnosis = {key: fact for key, fact in facts.items() if isinstance(fact, str | int)}
    return rejection
