"""How long jobs tell their caller what they are doing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maxagent.runs import Candidate


@dataclass(frozen=True)
class Update:
    """One step of a job. A `notable` update deserves a lasting line; the others replace each other."""

    message: str
    completed: int | None = None
    total: int | None = None
    notable: bool = False
    candidate: "Candidate | None" = None  # A candidate that has just been stored.
    barred: str | None = None  # The id of a candidate that can no longer win.


Listener = Callable[[Update], None]


def ignore(update: Update) -> None:
    """The listener of callers that want no progress."""
