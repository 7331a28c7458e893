"""Importing and tracing a candidate. Whatever it raises becomes a verdict that names its line."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.extend.core import ClosedJaxpr

from maxagent.judge.program import Program
from maxagent.judge.result import Rejected, Verdict
from maxagent.judge.task import Task
from maxagent.judge.tracing import jaxprs
from maxagent.judge.tracing.summary import summarise
from maxagent.sandbox.child import announce, describe_exception, is_out_of_memory, load_module


@dataclass(frozen=True)
class Trace:
    sizes: dict[int, int]  # How axis sizes were reduced; empty at the full shape.
    jaxpr: ClosedJaxpr
    program: Program


def reports_rejection(entry: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """For a child's entry point: hand a `Rejected` to the parent as data."""

    @functools.wraps(entry)
    def wrapped(**arguments: Any) -> dict[str, Any]:
        try:
            return entry(**arguments)
        except Rejected as rejection:
            return {"rejected": rejection.verdict, "reason": rejection.reason}

    return wrapped


@contextlib.contextmanager
def stage(name: str, on_error: Verdict) -> Iterator[None]:
    announce(name)
    try:
        yield
    except Rejected:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Rejected(on_error, f"{name} failed: {describe_exception(error, Path.cwd())}") from error


class Candidate:
    def __init__(self, function: Callable[..., list[Any]], task: Task) -> None:
        """`function` takes the task's arrays alone."""
        self.task = task
        self._function = function

    @classmethod
    def from_source(cls, source: str, task: Task) -> "Candidate":
        with stage("import", "invalid"):
            function = getattr(load_module("kernel", source), "workload", None)
        if not callable(function):
            raise Rejected("invalid", "the file must define a function `workload(*inputs)`")
        return cls(jaxprs.over_arrays(function, task.static_inputs), task)

    def trace(self, sizes: Mapping[int, int]) -> Trace:
        with stage("trace", "invalid"):
            traced = jaxprs.trace(self._function, [spec.resized(sizes) for spec in self.task.inputs])
        program = summarise(traced)
        if any("callback" in name and "debug" not in name for name in program.operations):
            raise Rejected("invalid", "the kernel calls back into Python; all its work must be in the traced program")
        if fault := next((call.fault for call in program.kernels if call.fault), None):
            raise Rejected("wrong", fault)
        actual, expected = jaxprs.output_specs(traced), [spec.resized(sizes) for spec in self.task.outputs]
        if actual != expected:
            returned, wanted = (", ".join(map(str, specs)) or "nothing" for specs in (actual, expected))
            raise Rejected("wrong", f"it returns {returned}, and the reference returns {wanted}")
        return Trace(dict(sizes), traced, program)
