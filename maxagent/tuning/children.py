"""Having a child trace a thin kernel, on the inputs of a judge's workload."""

from typing import TypeVar

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import Judge
from maxagent.tuning.protocol import KernelRequest

_SECONDS = 600.0

_Request = TypeVar("_Request", bound=KernelRequest)
_Reply = TypeVar("_Reply")


def request_for(judge: Judge, source: str) -> KernelRequest:
    return KernelRequest(judge.task, judge.target.platform, source, judge.workload.grad)


def ask(entry: sandbox.Entry[_Request, _Reply], request: _Request, failure: str) -> _Reply:
    """Raises `InputError` with the text `failure`, in which `{problem}` stands for the child's."""
    with sandbox.scratch_folder() as scratch:
        outcome = sandbox.run(entry, request, sandbox.Job(scratch, limits=sandbox.Limits(seconds=_SECONDS)))
    if outcome.status != "ok":
        raise InputError(failure.replace("{problem}", str(outcome.problem)))
    return outcome.reply
