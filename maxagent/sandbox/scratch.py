"""Scratch folders. Each is locked while it is in use, so that those of a killed job can be told from the others."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "maxagent-"
_GRACE_SECONDS = 5  # Between making a folder and locking it.
_LEAST_FREE_BYTES = 2**20


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """An empty temporary folder, which is deleted on leaving."""
    with (
        tempfile.TemporaryDirectory(".tmp", _PREFIX, parent, ignore_cleanup_errors=True) as folder,
        _opened(folder) as handle,
    ):
        fcntl.flock(handle, fcntl.LOCK_SH)
        yield Path(folder).resolve()


def remove_abandoned_scratch() -> None:
    """Delete this user's scratch folders that no living job holds."""
    parents = {Path("/tmp"), Path(tempfile.gettempdir())}
    for folder in [folder for parent in parents for folder in parent.glob(f"{_PREFIX}????????.tmp")]:
        with contextlib.suppress(OSError), _opened(folder) as handle:
            status = os.fstat(handle)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _GRACE_SECONDS:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)


def require_space(folder: Path) -> None:
    """A child that failed for want of space must not be blamed for it."""
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())


@contextlib.contextmanager
def _opened(folder: str | Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield handle
    finally:
        os.close(handle)
