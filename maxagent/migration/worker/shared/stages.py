"""The steps of a child's work, named so that one which ends the process can be left out by the next child."""

import contextlib
from collections.abc import Iterator

from maxagent.migration.emitted.parity_kit.example_guard import ExampleGuard
from maxagent.migration.protocol.stages import FatalStages
from maxagent.migration.worker.shared.time_limits import TookTooLong, hard_time_limit
from maxagent.sandbox.child import announce, is_out_of_memory

OUT_OF_MEMORY = "ran out of memory"
_LONGEST_NAME = 200  # The supervisor reads back no more.


class StageLost(Exception):
    """A stage crashed, hung or ran out of memory. The message is a phrase such as "ran out of memory"."""


def exhausts_memory(error: BaseException) -> bool:
    """Whether the error is a failed allocation. PyTorch raises a plain `RuntimeError`, so only its words tell."""
    return is_out_of_memory(error) or "DefaultCPUAllocator" in str(error)


@contextlib.contextmanager
def stage(name: str, seconds: float, fatal: FatalStages) -> Iterator[None]:
    """Run one step, and raise `StageLost` if it fails in that way or has ended an earlier child. Stages do not nest."""
    name = name.encode("unicode_escape").decode()[-_LONGEST_NAME:]
    if name in fatal:
        raise StageLost(fatal[name])
    announce(name)
    try:
        with hard_time_limit(seconds):
            yield
    except TookTooLong:
        raise StageLost(f"ran for more than {seconds:.0f} s") from None
    except Exception as error:
        if exhausts_memory(error):
            raise StageLost(OUT_OF_MEMORY) from None
        raise
    finally:
        announce("")


class AnnouncingGuard(ExampleGuard):
    """Makes each statement of the examples file a stage, so that one model that exhausts memory costs no other."""

    def starting(self, line: int) -> str:
        statement = super().starting(line)
        announce(statement)
        return statement
