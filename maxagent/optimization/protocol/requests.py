"""What the optimizer asks of its children. `entries.py` says what each does with it."""

from dataclasses import dataclass
from pathlib import Path

from maxagent.evidence import Basis
from maxagent.judge.protocol.task import Platform
from maxagent.kernels.workload import Workload
from maxagent.optimization.protocol.replies import DeviceTimes


@dataclass(frozen=True)
class ModelSubject:
    """A model, as example `number` of `examples` builds it. With `train`, its training step is what counts.

    `MigratedModel` describes the other fields. A model that was written in JAX has no `support`.
    """

    name: str
    root: Path
    package: str | None
    examples: str
    support: str | None
    examples_name: str
    number: int
    train: bool = False


@dataclass(frozen=True)
class WorkloadSubject:
    """A workload. It is run in `default_dtype` unless it names its own."""

    name: str
    workload: Workload
    default_dtype: str


Subject = ModelSubject | WorkloadSubject  # What can be profiled.


@dataclass(frozen=True)
class SubjectRequest:
    """What every child that imports a subject is told."""

    subject: Subject
    platform: Platform


@dataclass(frozen=True)
class ProfileRequest(SubjectRequest):
    """A subject to time on the CPU if the target `has_device`, and else to estimate on that `basis`."""

    has_device: bool
    basis: Basis
    writes_stablehlo: bool


@dataclass(frozen=True)
class DeviceProfileRequest:
    """A subject to time on a device, as the program and the inputs that are in `traced_folder`."""

    platform: Platform
    traced_folder: Path
    dtype: str
    writes_stablehlo: bool


@dataclass(frozen=True)
class AttributionRequest(SubjectRequest):
    """A device's times, to be charged to the subject's lines."""

    times: DeviceTimes


@dataclass(frozen=True)
class PatchRequest(SubjectRequest):
    """A model, and a copy of its folder with a patch applied."""

    subject: ModelSubject
    patched_root: Path


@dataclass(frozen=True)
class PatchCheckRequest(PatchRequest):
    """A patch to time on the CPU if the target `has_device`, and else to estimate on that `basis`."""

    has_device: bool
    basis: Basis


@dataclass(frozen=True)
class DevicePatchCheckRequest:
    """A patch to check on a device, as the programs of the original and of the patched model in these folders."""

    platform: Platform
    original_folder: Path
    patched_folder: Path
    train: bool
