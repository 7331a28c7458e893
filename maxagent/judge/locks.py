"""Sharing a device, or a result that is slow to compute, between the processes of one machine."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from maxagent.errors import Outage
from maxagent.typed_json import JsonCodec

_POLL_SECONDS = 0.02

_Result = TypeVar("_Result")


def compute_once(folder: Path, result_type: type[_Result], compute: Callable[[Path], _Result]) -> _Result:
    """Have the first of a job's workers call `compute` with `folder`, empty. The others read what it returned."""
    codec = JsonCodec(result_type)
    record = folder.with_suffix(".json")
    with locked(folder.with_suffix(".lock")):
        if not record.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            unfinished = folder / record.name
            unfinished.write_text(codec.encode(compute(folder)))
            unfinished.rename(record)
        return codec.decode(record.read_text())


@contextlib.contextmanager
def locked(path: Path, seconds: float | None = None) -> Iterator[None]:
    """Lock out every other process on this machine, until the holder leaves or dies. Wait at most `seconds`."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_open_lock_file(path))
            if seconds is None:
                fcntl.flock(file, fcntl.LOCK_EX)
            elif not _lock_within(file, seconds):
                raise Outage(
                    f"Another maxagent job has held {path} for {seconds / 60:g} minutes, and may be suspended. End it. "
                    "Then run the command again, or go on with `maxagent evolve --resume`."
                )
        except OSError as error:
            raise Outage(f"Cannot lock {path} ({error.strerror}). Set TMPDIR to a local folder.") from None
        yield


def _lock_within(file: IO[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _open_lock_file(path: Path) -> IO[bytes]:
    """Open it for writing, without which a network file system grants no exclusive lock. All users share the file."""
    with contextlib.suppress(FileExistsError), path.open("xb") as created:
        os.fchmod(created.fileno(), 0o666)
    try:
        return path.open("r+b")
    except PermissionError:  # It is another user's, which a local disk still lets us lock.
        return path.open("rb")
