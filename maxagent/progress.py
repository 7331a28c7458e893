"""How long jobs tell their caller what they are doing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Update:
    """One step of a job. A `notable` update deserves a lasting line; the others replace each other."""

    message: str
    completed: int | None = None
    total: int | None = None
    notable: bool = False


Listener = Callable[[Update], None]


def ignore(update: Update) -> None:
    """The listener of callers that want no progress."""
