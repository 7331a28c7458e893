"""The inside of the sandbox: a keeper process, and the confined worker that it forks.

The keeper runs no foreign code. It holds a lifeline to the supervisor and kills the process group when that
closes, so nothing outlives a supervisor that was itself killed.
"""

import gc
import json
import os
import resource
import signal
import sys
import threading
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from maxagent.sandbox import entries
from maxagent.sandbox.confinement import confine
from maxagent.source_files import encode_source

ORDER_FILE = "order.json"
RESULT_FILE = ".result.json"
STAGE_FILE = ".stage"
_ALLOCATIONS_PER_COLLECTION = 20_000  # Tracing makes many objects that live long, and few cycles.

_scratch: Path | None = None


@dataclass(frozen=True)
class Order:
    """What the supervisor asks of a child. `entry` is an entry's address, and `request` its request as JSON."""

    entry: str
    request: str
    confined: bool
    readable: list[str]
    file_bytes: int
    data_bytes: int


def announce(stage: str) -> None:
    """Record what the job is doing, so that a time-out or a crash can be placed."""
    if _scratch is not None:
        (_scratch / STAGE_FILE).write_text(stage)


def load_module(name: str, source: str, file_name: str, package: str) -> types.ModuleType:
    """Import `source` from a file in the scratch folder, so that tracebacks and `inspect` can find its lines."""
    path = Path(file_name).resolve()
    path.write_bytes(encode_source(source))
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def describe_exception(error: BaseException, within: Path, limit: int = 500) -> str:
    """One line: the exception, and the innermost line of a file under `within` that led to it."""
    message = " ".join(str(error).split())
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if len(text) > limit:
        text = text[:limit] + "…"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(within):
            return f"{text} ({Path(frame.filename).relative_to(within)}, line {frame.lineno})"
    return text


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "Out of memory allocating" in str(error)


def _work(order: Order) -> NoReturn:
    global _scratch
    _scratch = scratch = Path.cwd()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (order.file_bytes, order.file_bytes))
    if sys.platform == "linux" and order.confined:
        # The supervisor enforces the real limit on resident memory. This refuses an absurd request at once.
        resource.setrlimit(resource.RLIMIT_DATA, (order.data_bytes, order.data_bytes))
        confine([*map(Path, order.readable), Path("/proc/self")], [scratch, Path(os.devnull)])
    try:
        report = json.dumps({"status": "ok", "reply": entries.find(order.entry).answer(order.request)})
    except BaseException as error:
        traceback.print_exc()
        status = "memory" if is_out_of_memory(error) else "raised"
        report = json.dumps({"status": status, "problem": describe_exception(error, scratch)})
    (scratch / RESULT_FILE).write_text(report)
    os._exit(0)  # Threads that the job left running must not hold the process.


def _end_group_when_orphaned() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(control_folder: str) -> None:
    """The keeper: fork the worker, record how it ended, and end the whole group."""
    control = Path(control_folder)
    order = Order(**json.loads((control / ORDER_FILE).read_text()))
    worker = os.fork()
    if worker == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        try:
            _work(order)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    threading.Thread(target=_end_group_when_orphaned, daemon=True).start()
    (control / "exit_code").write_text(str(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))
    os.killpg(0, signal.SIGKILL)
