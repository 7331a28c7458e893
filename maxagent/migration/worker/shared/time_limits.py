"""Time limits inside a child, so that one slow step does not cost all of its work."""

import contextlib
import faulthandler
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from maxagent.migration.protocol.stages import HANG_FILE

_GRACE_SECONDS = 20


class TookTooLong(BaseException):
    """A time limit has passed. It is not an `Exception`, so that the code being timed does not catch it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TookTooLong` in the Python code inside. An outer limit is paused meanwhile."""

    def expire(*_: Any) -> NoReturn:
        raise TookTooLong(f"it ran for more than {seconds:g} s")

    outer_handler = signal.signal(signal.SIGALRM, expire)
    outer_seconds, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer_seconds)
        signal.signal(signal.SIGALRM, outer_handler)


@contextlib.contextmanager
def ending_a_hang(seconds: float) -> Iterator[None]:
    """End the process after `seconds`, and say so in `HANG_FILE`. Native code never sees `time_limit`'s alarm."""
    with Path(HANG_FILE).open("w") as file:
        faulthandler.dump_traceback_later(seconds, exit=True, file=file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def hard_time_limit(seconds: float) -> Iterator[None]:
    """Raise `TookTooLong` after `seconds`, and end the process a little later if that did not get through."""
    with ending_a_hang(seconds + _GRACE_SECONDS), time_limit(seconds):
        yield
