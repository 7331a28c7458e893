"""Having candidates judged: the interface that a search uses, and its two implementations for one machine."""

import functools
from collections.abc import Callable
from typing import Protocol, TypedDict, Unpack

from maxagent.evidence import TimeSource
from maxagent.judge import CheckResult, Judge
from maxagent.runs.results import describe_result_time, describe_verdict, is_unchecked
from maxagent.sandbox import Pool

PendingResult = Callable[[], CheckResult]  # Calling it waits for the verdict.


class JudgeOptions(TypedDict, total=False):
    """The options of `Judge.evaluate` that a search gives. All but the first are for its winner alone."""

    skip_correctness: bool
    full_shape: bool
    full_shape_seconds: float
    seed: str | None


class Evaluator(Protocol):
    """Where a search's candidates are judged. `cluster.py` has the implementation for several machines."""

    @property
    def width(self) -> int:
        """How many candidates it can judge at once."""

    @property
    def time_source(self) -> TimeSource:
        """The source of the times by which the search is to compare candidates."""

    def start(self, source: str, **options: Unpack[JudgeOptions]) -> PendingResult:
        """Begin to judge a kernel, without waiting for its verdict."""


class DirectEvaluator:
    """Judges without Ray: this process starts the judge's children when the verdict is asked for."""

    width = 1

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.time_source: TimeSource = judge.target.time_source

    def start(self, source: str, **options: Unpack[JudgeOptions]) -> PendingResult:
        return functools.partial(self._judge.evaluate, source, **options)


class LocalEvaluator:
    """Judges on Ray workers of this machine, which share this process's judge."""

    def __init__(self, judge: Judge, pool: Pool) -> None:
        self._judge = judge
        self._pool = pool
        self._is_exclusive = judge.target.has_device  # Two timings at once would slow each other down.
        self.width = 1 if self._is_exclusive else pool.slots
        self.time_source: TimeSource = judge.target.time_source

    def start(self, source: str, **options: Unpack[JudgeOptions]) -> PendingResult:
        evaluate = functools.partial(self._judge.evaluate, **options)
        return self._pool.submit(evaluate, source, exclusive=self._is_exclusive)


def describe_outcome(result: CheckResult) -> str:
    """A result in a few words for a line of progress: its time if it has one, and else its verdict."""
    if is_unchecked(result.to_json()):
        return f"{describe_result_time(result.to_json())}, not checked"
    is_timed = result.verdict == "correct" and result.time_ms
    outcome = describe_result_time(result.to_json()) if is_timed else describe_verdict(result.to_json())
    if result.evidence == "measured" and result.speedup:
        outcome += f", {result.speedup:.3g}× the baseline's speed"
    return outcome
