"""The lock files by which a process claims a run. A lock ends with its process, however that ends."""

import fcntl
import time
from pathlib import Path
from typing import IO

_TRIES, _PAUSE_SECONDS = 4, 0.05


def take_lock(file: IO[str]) -> bool:
    """Lock an open file until it is closed, or return False. It tries again, since `is_locked` holds it an instant."""
    for _ in range(_TRIES):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_PAUSE_SECONDS)
        else:
            return True
    return False


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
