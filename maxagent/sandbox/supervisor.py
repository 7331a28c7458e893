"""The outside of the sandbox: start a child, hold it to its limits, and say how it ended."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from pydantic import ValidationError

from maxagent.errors import InputError
from maxagent.sandbox.child import ORDER_FILE, RESULT_FILE, STAGE_FILE, Order
from maxagent.sandbox.confinement import missing_protections
from maxagent.sandbox.entries import Entry, Reply, Request, address_of
from maxagent.sandbox.environment import default_readable
from maxagent.sandbox.job import GIB, Job, Limits, Outcome, Status
from maxagent.sandbox.launch import keeper_for
from maxagent.sandbox.scratch import require_space, scratch_folder

_POLL_SECONDS = 0.1
_SHARE_FOR_WALKING = 0.01  # Of a core. A scratch folder with many files is measured less often.
_TEARDOWN_SECONDS = 30
_MAX_RESULT_BYTES = 256 * 2**20
_PRINTED_TAIL_BYTES = 4000
_SPARE_MEMORY_SHARE = 0.08
# Thread stacks and allocator arenas count against RLIMIT_DATA long before they are resident.
_RESERVED_BYTES_PER_CPU = GIB // 2


def require_confinement(allow_unconfined: bool) -> None:
    """Refuse to go on without confinement, as a caller must before it runs code that a model may have written."""
    if not allow_unconfined and (missing := missing_protections()):
        raise InputError(
            f"This system cannot confine the code: {'; '.join(missing)}. "
            "If you have read the code and trust it, pass --allow-unconfined."
        )


def run(entry: Entry[Request, Reply], request: Request, job: Job) -> Outcome[Reply]:
    """Have a child answer the request. When this returns or raises, none of its processes is left."""
    with scratch_folder() as control:
        order = Order(
            entry=address_of(entry.function),
            request=entry.encode_request(request),
            confined=not job.drives_device,
            readable=[str(path) for path in (*default_readable(), *job.readable)],
            file_bytes=max(job.limits.scratch_bytes, job.limits.printed_bytes) + 1,
            data_bytes=2 * job.limits.memory_bytes + (4 + (os.cpu_count() or 1)) * _RESERVED_BYTES_PER_CPU,
        )
        (control / ORDER_FILE).write_text(json.dumps(dataclasses.asdict(order)))
        log = control / "printed"
        preload = address_of(entry.preload) if entry.preload and not job.drives_device else None
        with log.open("ab") as printed, keeper_for(job, preload, control, printed) as (group, lifeline):
            breach = _watch(group, lifeline, job, log)
        if job.drives_device:
            _await_end(group)
        require_space(job.scratch)
        stage, tail = _tail(job.scratch / STAGE_FILE, 200), _tail(log, _PRINTED_TAIL_BYTES)
        if breach:
            return Outcome(breach[0], None, breach[1], stage, tail)
        status, result, problem = _read_report(entry, job, _tail(control / "exit_code", 10))
        return Outcome(status, result, problem, stage, tail)


def _watch(group: int, lifeline: socket.socket, job: Job, log: Path) -> tuple[Status, str] | None:
    """Wait until the child ends or passes a limit. Returns the status and the problem if it passed one."""
    limits, is_starting = job.limits, job.limits.start_seconds is not None
    seconds = limits.start_seconds or limits.seconds
    deadline = time.monotonic() + seconds
    lifeline.settimeout(_POLL_SECONDS)
    has_ended, next_walk = False, 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            has_ended = not lifeline.recv(1)
        if log.stat().st_size > limits.printed_bytes:
            return "output", f"printed more than the limit of {_size(limits.printed_bytes)}"
        if has_ended or time.monotonic() > next_walk:
            started = time.thread_time()
            if _folder_bytes(job.scratch) > limits.scratch_bytes:
                return "output", f"wrote more than the limit of {_size(limits.scratch_bytes)}"
            next_walk = time.monotonic() + min((time.thread_time() - started) / _SHARE_FOR_WALKING, 1)
        if has_ended:
            return None
        if is_starting and (job.scratch / STAGE_FILE).exists():
            is_starting, seconds, deadline = False, limits.seconds, time.monotonic() + limits.seconds
        if time.monotonic() > deadline:
            return "timeout", f"ran past the time limit of {seconds:g} s"
        resident = _resident_bytes(group)
        if len(resident) > limits.processes:
            return "crashed", f"started more than the limit of {limits.processes} processes"
        if sum(resident) > limits.memory_bytes:
            return "memory", _out_of_memory(limits)
        if _starves_the_machine(sum(resident)):
            return "memory", f"held {_size(sum(resident))} when the machine ran out of memory"


def _starves_the_machine(resident_bytes: int) -> bool:
    """Children within their limits may together fill it. Without swap it would then hang, not kill one of them."""
    memory = psutil.virtual_memory()
    return memory.available < _SPARE_MEMORY_SHARE * memory.total < resident_bytes


def _members(group: int) -> Iterator[psutil.Process]:
    """The job's processes. They are found by group, because orphans have left the keeper's tree."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                yield psutil.Process(pid)


def _resident_bytes(group: int) -> list[int]:
    """The resident memory of each process in the group."""
    sizes = []
    for process in _members(group):
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return sizes


def _await_end(group: int) -> None:
    """A killed process takes seconds to let go of a TPU, and until then the next child would find it busy."""
    deadline = time.monotonic() + _TEARDOWN_SECONDS
    while any(map(_is_exiting, _members(group))) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_exiting(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def _read_report(entry: Entry[Request, Reply], job: Job, exit_code: str) -> tuple[Status, Reply | None, str]:
    code = int(exit_code or -signal.SIGKILL)
    if code < 0:
        return "crashed", None, f"was killed by signal {-code} ({signal.strsignal(-code)})"
    try:
        report = json.loads(_tail(job.scratch / RESULT_FILE, _MAX_RESULT_BYTES))
        if report["status"] == "ok":
            return "ok", entry.decode_reply(report["reply"]), ""
        if report["status"] == "memory":
            return "memory", None, _out_of_memory(job.limits)
        return "raised", None, str(report["problem"])
    except ValidationError:
        return "crashed", None, "left a garbled report"
    except (ValueError, KeyError, TypeError):
        return "crashed", None, f"exited with status {code} before it had a result"


def _tail(path: Path, size: int) -> str:
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")


def _out_of_memory(limits: Limits) -> str:
    return f"ran out of memory (the limit is {_size(limits.memory_bytes)})"


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.3g} MiB"
