"""What to run in a confined child, and how it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, cast

import psutil

from maxagent.sandbox.entries import Reply

GIB = 2**30

Status = Literal["ok", "raised", "timeout", "memory", "output", "crashed"]


def _default_memory() -> int:
    return min(16 * GIB, psutil.virtual_memory().total // 3)


@dataclass(frozen=True)
class Limits:
    """Passing any of these ends the child and every process that it started.

    With `start_seconds`, the child has that long to announce its first stage, and `seconds` count from then.
    """

    seconds: float = 120.0
    memory_bytes: int = field(default_factory=_default_memory)
    printed_bytes: int = 8 * 2**20
    scratch_bytes: int = 8 * GIB
    processes: int = 64
    start_seconds: float | None = None


@dataclass(frozen=True)
class Job:
    """Where and under what limits a child runs.

    The child starts in `scratch`, the only place where it may write. It may read Python's installation,
    the system's libraries and `readable`.

    `environment` is set after an entry's preload has run, and a job that `drives_device` gets no preload.
    A job that `drives_device` keeps its limits but is not confined, so it must run no foreign Python.
    """

    scratch: Path
    readable: tuple[Path, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    drives_device: bool = False


@dataclass(frozen=True)
class Outcome(Generic[Reply]):
    """`problem` is a phrase for people, such as "ran past the limit of 5 s"; `stage` is the last one announced."""

    status: Status
    result: Reply | None = None
    problem: str = ""
    stage: str = ""
    printed: str = ""

    @property
    def reply(self) -> Reply:
        """What the entry returned. Only an outcome whose status is "ok" has one."""
        assert self.status == "ok", self.problem
        return cast(Reply, self.result)
