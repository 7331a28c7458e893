"""An exception from a child, as data."""

import traceback
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RaisedError:
    """An exception's kind and message, and the line of the project that led to it. `str` gives one line of text."""

    kind: str  # The name of the exception's class.
    message: str
    file: str | None = None  # Relative to the project's root.
    line: int | None = None

    @classmethod
    def of(cls, error: BaseException, root: Path, limit: int = 500, library: str = "") -> "RaisedError":
        """Place `error` at the innermost line under `root`, and cut its kind and message to `limit` characters.

        The module or package named `library` is passed over, since the line that called into it says more.
        """
        kind, message = type(error).__name__, " ".join(str(error).split())
        room = limit - len(f"{kind}: ")
        if len(message) > room:
            message = message[:room] + "…"
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            file = Path(frame.filename)
            if file.is_relative_to(root) and library not in file.relative_to(root).with_suffix("").parts[:1]:
                return cls(kind, message, str(file.relative_to(root)), frame.lineno)
        return cls(kind, message)

    @property
    def place(self) -> str:
        """The file and line as they end a message, or nothing if they are unknown."""
        return f" ({self.file}, line {self.line})" if self.file else ""

    def __str__(self) -> str:
        summary = f"{self.kind}: {self.message}" if self.message else self.kind
        return summary + self.place
