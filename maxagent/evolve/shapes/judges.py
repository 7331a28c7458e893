"""One workload's judges, at whichever shapes are asked for."""

import contextlib
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Self

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import CheckResult, Judge, Target, open_judge
from maxagent.judge.protocol.task import Task
from maxagent.kernels.shapes import Shape
from maxagent.kernels.workload import Workload

_MAX_KEPT_BYTES = 2**31  # Of the open judges' inputs and outputs on disk.

ShapeKey = tuple[tuple[str, int], ...]


def key_of(shape: Shape) -> ShapeKey:
    return tuple(sorted(shape.items()))


class Judges:
    """Opens a judge for each shape, which takes seconds, and keeps it for as long as the disk allows."""

    def __init__(self, workload: Workload, target: Target, timeout: float, cache: Path | None) -> None:
        self.workload = workload
        self.target = target
        self._timeout = timeout
        self._cache = cache
        self._open: dict[ShapeKey, tuple[Judge, contextlib.ExitStack]] = {}  # The one that was used last comes last.
        self._tasks: dict[ShapeKey, Task] = {}
        self._timings: dict[tuple[str, ShapeKey], CheckResult] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for _, cleanup in self._open.values():
            cleanup.close()

    def workload_at(self, shape: Shape) -> Workload:
        return dataclasses.replace(self.workload, shape=self.workload.shape | shape)

    def task(self, shape: Shape) -> Task:
        """The traced workload, whose files may be gone. Raises `InputError` if it cannot take the shape."""
        return self._tasks.get(key_of(shape)) or self._judge(shape).task

    def time(self, source: str, shape: Shape) -> CheckResult:
        """A kernel's figures, without a check of its outputs."""
        key = source, key_of(shape)
        if key not in self._timings:
            judge = self._judge_or_refusal(shape)
            self._timings[key] = judge.evaluate(source, skip_correctness=True) if isinstance(judge, Judge) else judge
        return self._timings[key]

    def check(
        self, source: str, shape: Shape, *, timed: bool = False, held: Collection[int] = (), modulus: int = 1
    ) -> CheckResult:
        """The verdict on a kernel. At a reduced shape, the extents at the positions `held` keep their remainders."""
        judge = self._judge_or_refusal(shape)
        if not isinstance(judge, Judge):
            return judge
        oracle = dataclasses.replace(judge.oracle, task=keeping_remainders(judge.task, held, modulus))
        return dataclasses.replace(judge, oracle=oracle).evaluate(source, with_baseline=timed)

    def _judge_or_refusal(self, shape: Shape) -> Judge | CheckResult:
        """No kernel is right at a shape that the workload itself refuses."""
        try:
            return self._judge(shape)
        except sandbox.Outage:
            raise
        except InputError as error:
            target = self.target
            return CheckResult("unverified", str(error).rstrip("."), target.name, target.evidence, basis=target.basis)

    def _judge(self, shape: Shape) -> Judge:
        key = key_of(shape)
        if key not in self._open:
            self._make_room()
            cleanup = contextlib.ExitStack()
            judge = cleanup.enter_context(open_judge(self.workload_at(shape), self.target, self._timeout, self._cache))
            self._open[key], self._tasks[key] = (judge, cleanup), judge.task
        self._open[key] = self._open.pop(key)
        return self._open[key][0]

    def _make_room(self) -> None:
        kept_bytes = 0
        for key, (judge, cleanup) in reversed(list(self._open.items())):
            kept_bytes += sum(file.stat().st_size for file in judge.oracle.folder.rglob("*"))
            if kept_bytes > _MAX_KEPT_BYTES:
                cleanup.close()
                del self._open[key]


def keeping_remainders(task: Task, held: Collection[int], modulus: int) -> Task:
    """The task with only those reduced shapes at which the extents at `held` are unchanged modulo `modulus`.

    By itself the judge keeps only the remainder after 128, and only of a long size.
    """
    full = task.full.extents()
    dimensions = {}
    for name, dimension in task.dimensions.items():
        extents = {
            size: reduced
            for size, reduced in dimension.extents.items()
            if all((full[position] - reduced[position]) % modulus == 0 for position in held)
        }
        if extents:
            dimensions[name] = dimension.model_copy(update={"extents": extents})
    # What must stay a multiple of a dimension that can no longer shrink is left whole too.
    while bound := [name for name, dimension in dimensions.items() if not set(dimension.exceeds) <= dimensions.keys()]:
        del dimensions[bound[0]]
    return task.model_copy(update={"dimensions": dimensions})
