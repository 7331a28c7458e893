"""Running the optimizer's entries, and turning a child's failure into an error for the user."""

from pathlib import Path
from typing import Any, TypeVar

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import DEVICE_START_SECONDS, Accelerator, Target, require_started
from maxagent.optimization.protocol.names import RUNNING_THE_ORIGINAL
from maxagent.optimization.protocol.replies import SubjectRefused
from maxagent.optimization.protocol.requests import ModelSubject, Subject, SubjectRequest

_SECONDS = 1800
_SCRATCH_BYTES = 32 * 2**30  # A model's weights pass through it on their way to a device.

_AnySubjectRequest = TypeVar("_AnySubjectRequest", bound=SubjectRequest)
_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


def run_confined(
    entry: sandbox.Entry[_AnySubjectRequest, _Reply | SubjectRefused],
    request: _AnySubjectRequest,
    target: Target,
    folder: Path,
    readable: tuple[Path, ...] = (),
) -> _Reply:
    """Run a child that imports the subject, in `folder`. Raises `InputError` if the subject does not run."""
    if isinstance(request.subject, ModelSubject):
        readable = (*readable, request.subject.root)
    limits = sandbox.Limits(seconds=_SECONDS, scratch_bytes=_SCRATCH_BYTES)
    folder.mkdir(exist_ok=True)
    outcome = sandbox.run(entry, request, sandbox.Job(folder, readable, target.confined_environment(), limits))
    if outcome.status != "ok":
        raise _stopped(request.subject, outcome)
    if isinstance(reply := outcome.reply, SubjectRefused):
        raise InputError(reply.message)
    return reply


def run_on_device(
    entry: sandbox.Entry[_Request, _Reply], request: _Request, subject: Subject, device: Accelerator, folder: Path
) -> _Reply:
    """Run a child that drives the device, in `folder`. A fault of the machine raises `Outage`."""
    limits = sandbox.Limits(seconds=_SECONDS, start_seconds=DEVICE_START_SECONDS)
    folder.mkdir(exist_ok=True)
    job = sandbox.Job(folder, environment=device.environment, limits=limits, drives_device=True)
    with device.turn():
        outcome = sandbox.run(entry, request, job)
        require_started(outcome)
        if outcome.status == "ok":
            return outcome.reply
        if outcome.stage == RUNNING_THE_ORIGINAL:
            raise device.outage(f"{subject.name} stopped before any kernel was in it: {outcome.problem}")
        device.require_health()
    raise _stopped(subject, outcome)


def _stopped(subject: Subject, outcome: sandbox.Outcome[Any]) -> InputError:
    during = f" while {outcome.stage}" if outcome.stage else ""
    fix = "Fix that and run again" if outcome.status == "raised" else "Try smaller inputs"
    return InputError(f"{subject.name} stopped{during}: {outcome.problem.rstrip('.')}. {fix}.")
