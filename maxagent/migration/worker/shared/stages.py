"""The steps of a child's work, named so that one which ends the process can be left out by the next child."""

import contextlib
import faulthandler
from collections.abc import Iterator, Mapping
from pathlib import Path

from maxagent.migration.emitted.parity_kit.example_guard import ExampleGuard
from maxagent.migration.protocol.cases import HANG_FILE
from maxagent.migration.worker.shared.importer import TookTooLong, time_limit
from maxagent.sandbox.child import announce, is_out_of_memory

_GRACE_SECONDS = 20
_LONGEST_NAME = 200  # The supervisor reads back no more.


class Lost(Exception):
    """A stage crashed, hung or ran out of memory. The message is a phrase such as "ran out of memory"."""


def exhausts_memory(error: BaseException) -> bool:
    return is_out_of_memory(error) or "DefaultCPUAllocator" in str(error)  # PyTorch raises a plain RuntimeError.


@contextlib.contextmanager
def ending_a_hang(seconds: float) -> Iterator[None]:
    """Native code never sees the alarm of `time_limit`, so this ends the process, and says so in `HANG_FILE`."""
    with Path(HANG_FILE).open("w") as file:
        faulthandler.dump_traceback_later(seconds, exit=True, file=file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def stage(name: str, seconds: float, fatal: Mapping[str, str]) -> Iterator[None]:
    """`fatal` has the stages that ended earlier children, and how. Stages do not nest."""
    name = name.encode("unicode_escape").decode()[-_LONGEST_NAME:]
    if name in fatal:
        raise Lost(fatal[name])
    announce(name)
    try:
        with ending_a_hang(seconds + _GRACE_SECONDS), time_limit(seconds):
            yield
    except TookTooLong:
        raise Lost(f"ran for more than {seconds:.0f} s") from None
    except Exception as error:
        if exhausts_memory(error):
            raise Lost("ran out of memory") from None
        raise
    finally:
        announce("")


class AnnouncingGuard(ExampleGuard):
    """Each statement of the examples file is a stage, so that one model that exhausts memory costs no other."""

    def starting(self, line: int) -> str:
        announce(statement := super().starting(line))
        return statement
