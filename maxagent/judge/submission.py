"""A candidate once it has been traced. From here on none of its Python runs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.judge.children import ChildRunner
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Task, as_arguments

_MOST_PROGRAMS = 8


@dataclass(frozen=True)
class Submission:
    """`sizes` has an entry for each program in `folder`: the full shape's first, then reduced ones, smallest first."""

    attempt: ChildRunner
    task: Task
    platform: Platform
    folder: Path
    sizes: list[dict[str, int]]

    @classmethod
    def traced(
        cls, source: str, attempt: ChildRunner, task: Task, platform: Platform, *, reduces: bool
    ) -> "Submission":
        arguments = {"source": source, "reduces": reduces, **as_arguments(task, platform)}
        report, folder = attempt.run("candidate:export", arguments)
        try:  # The candidate can overwrite its process's report.
            sizes = [{}, *({str(name): int(size) for name, size in one.items()} for one in report["sizes"][1:])]
            submission = cls(attempt, task, platform, folder, sizes[:_MOST_PROGRAMS])
            for number, one in enumerate(submission.sizes):
                task.at(one)
                submission.program(number).stat()
        except (AttributeError, KeyError, OSError, OverflowError, TypeError, ValueError) as error:
            raise Rejected("crashed", f"left a garbled report ({type(error).__name__})") from error
        return submission

    @property
    def setting(self) -> dict[str, Any]:
        """The arguments that every child takes."""
        return as_arguments(self.task, self.platform)

    def program(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def digest(self) -> str:
        """The same for sources that differ only in comments, names, or knobs that have no effect."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        for file in filter(Path.is_file, map(self.program, range(len(self.sizes)))):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def run(self, entry: str, given: Path | None = None, *, options: Any = None, **arguments: Any) -> tuple[Any, Path]:
        """Run a child that may read the programs, and the inputs in `given`. `options` go to `ChildRunner.run`."""
        readable = (self.folder, self.task.folder, *([given] if given else []))
        arguments |= self.setting | ({"given": str(given)} if given else {})
        return self.attempt.run(entry, arguments, readable=readable, **(options or {}))
