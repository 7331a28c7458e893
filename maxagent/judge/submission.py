"""A candidate once it has been traced. From here on none of its Python runs."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from maxagent import sandbox
from maxagent.judge import entries
from maxagent.judge.children import ChildOutput, ChildRunner
from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.replies import Rejection
from maxagent.judge.protocol.requests import AssessRequest, TraceRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Sizes, Task

_MAX_REDUCED_SHAPES = 7

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class ReducedProgram:
    """The file of a program that was traced at a reduced shape."""

    sizes: Sizes
    file: Path


@dataclass(frozen=True)
class Submission:
    """A kernel's traced programs, which lie in `folder`, and the runner of the children that work on them."""

    runner: ChildRunner
    task: Task
    platform: Platform
    folder: Path
    reduced_programs: tuple[ReducedProgram, ...] = ()  # Smallest first.

    @property
    def full_program(self) -> Path:
        return program_file(self.folder)

    @property
    def assess_request(self) -> AssessRequest:
        return AssessRequest(self.task, self.platform, self.full_program)

    def digest(self) -> str:
        """A hash that is the same for sources that differ only in comments, names, or knobs that have no effect."""
        digest = hashlib.sha256(repr([program.sizes for program in self.reduced_programs]).encode())
        for file in (self.full_program, *(program.file for program in self.reduced_programs)):
            if file.is_file():
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def run(
        self,
        entry: sandbox.Entry[_Request, _Reply | Rejection],
        request: _Request,
        *,
        readable: tuple[Path, ...] = (),
        environment: Mapping[str, str] | None = None,
        drives_device: bool = False,
    ) -> ChildOutput[_Reply]:
        """Run a child that may read the kernel's programs, the task's folder and `readable`."""
        readable = (self.folder, self.task.folder, *readable)
        return self.runner.run(entry, request, readable=readable, environment=environment, drives_device=drives_device)


def trace_jax_kernel(source: str, runner: ChildRunner, task: Task, platform: Platform, *, reduces: bool) -> Submission:
    """Trace a kernel at the full shape, and with `reduces` at some reduced ones too. Raises `Rejected`."""
    output = runner.run(entries.trace_candidate, TraceRequest(task, platform, source, reduces))
    shapes = enumerate(output.reply.reduced_sizes[:_MAX_REDUCED_SHAPES], start=1)
    reduced = tuple(ReducedProgram(sizes, program_file(output.folder, number)) for number, sizes in shapes)
    submission = Submission(runner, task, platform, output.folder, reduced)
    try:  # The candidate can overwrite its process's reply, so the shapes and the files may not exist.
        submission.full_program.stat()
        for program in reduced:
            task.at(program.sizes)
            program.file.stat()
    except (KeyError, OSError, OverflowError, ValueError) as error:
        raise Rejected("crashed", f"left a garbled report ({type(error).__name__})") from error
    return submission
