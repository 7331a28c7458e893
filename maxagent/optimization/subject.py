"""What is profiled: a migrated model with one of its examples, or a workload."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import DEVICE_START_SECONDS, Accelerator, Target, require_jax_reference, require_started
from maxagent.kernels.workload import load_workload
from maxagent.migration import read_migrated_model

REFUSED = "refused"  # The key of a child's report that holds a message for the user.
RUNNING_THE_ORIGINAL = "running the original model"

_SECONDS = 1800
_SCRATCH_BYTES = 32 * 2**30  # A model's weights pass through it on their way to a device.
_CHILDREN = "maxagent.optimization.worker"


@dataclass(frozen=True)
class Subject:
    """A model has a `root`. `examples` are in JAX, and `support` is what they need of the support library."""

    name: str
    root: str | None = None
    package: str | None = None
    examples: str = ""
    support: str = ""
    example: int = 1
    workload: dict[str, Any] | None = None
    examples_name: str = ""


def find_subject(
    name: str | Path, target: Target, examples: str | Path | None, example: int, shape: str | None, dtype: str | None
) -> Subject:
    target.require_xla()
    if target.platform.devices > 1:
        raise InputError(f"A profile is of one device, and {target.name} has several. Give --target one chip.")
    if not Path(name).is_dir():
        if examples and not Path(name).exists():
            raise InputError(f"There is no folder {name}. Give the one that `maxagent migrate` wrote.")
        if examples:
            raise InputError("--examples is for a migrated model. Give its folder, or leave the option out.")
        workload = load_workload(name, target.backend, shape, dtype)
        require_jax_reference(workload)
        return Subject(workload.name, workload=dataclasses.asdict(workload))
    if shape or dtype:
        raise InputError("--shape and --dtype are for workloads. Give a model its sizes with --examples.")
    if example < 1:
        raise InputError(f"--example is {example}. They count from 1.")
    if (model := read_migrated_model(name, examples)) is None:
        raise InputError(f"{name} holds no migration. Give the folder that `maxagent migrate` wrote, or a workload.")
    return Subject(
        str(name), str(model.root), model.package, model.examples, model.support, example, None, model.examples_name
    )


def drives_accelerator(target: Target) -> TypeGuard[Accelerator]:
    return isinstance(target, Accelerator)


def run_child(
    entry: str, subject: Subject, target: Target, folder: Path, readable: tuple[Path, ...] = (), **arguments: Any
) -> Any:
    """Run a child that imports the subject. It is always confined, so its JAX has only the CPU."""
    environment = target.confined_environment()
    arguments |= {"subject": dataclasses.asdict(subject), "platform": target.platform.model_dump(mode="json")}
    readable += (Path(subject.root),) if subject.root else ()
    limits = sandbox.Limits(seconds=_SECONDS, scratch_bytes=_SCRATCH_BYTES)
    folder.mkdir(exist_ok=True)
    job = sandbox.NamedJob(
        f"{_CHILDREN}.{entry}", arguments, folder, readable, environment, limits, (f"{_CHILDREN}.preload",)
    )
    if (outcome := sandbox.run_named(job)).status != "ok":
        raise InputError(_stopped(subject, outcome))
    if REFUSED in outcome.result:
        raise InputError(str(outcome.result[REFUSED]))
    return outcome.result


def run_on_device(entry: str, subject: Subject, target: Accelerator, folder: Path, **arguments: Any) -> Any:
    """Run a child that drives the device, on programs that `run_child` has traced. A machine's fault is an `Outage`."""
    arguments |= {"platform": target.platform.model_dump(mode="json")}
    limits = sandbox.Limits(seconds=_SECONDS, start_seconds=DEVICE_START_SECONDS)
    folder.mkdir(exist_ok=True)
    job = sandbox.NamedJob(
        f"{_CHILDREN}.on_device:{entry}", arguments, folder, (), target.environment, limits, drives_device=True
    )
    with target.turn():
        require_started(outcome := sandbox.run_named(job))
        if outcome.status == "ok":
            return outcome.result
        if outcome.stage == RUNNING_THE_ORIGINAL:
            raise target.outage(f"{subject.name} stopped before any kernel was in it: {outcome.problem}")
        target.require_health()
    raise InputError(_stopped(subject, outcome))


def _stopped(subject: Subject, outcome: sandbox.Outcome) -> str:
    during = f" while {outcome.stage}" if outcome.stage else ""
    fix = "Fix that and run again" if outcome.status == "raised" else "Try smaller inputs"
    return f"{subject.name} stopped{during}: {outcome.problem.rstrip('.')}. {fix}."
