"""What the judge asks of its children. `judge/entries.py` pairs each request with its reply.

A `program` is the file of a traced program. An `inputs_folder` holds the inputs of each variant, under its name.
"""

from dataclasses import dataclass
from pathlib import Path

from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.task import Platform, SeededWorkload, Sizes, Task


@dataclass(frozen=True)
class DescribeRequest:
    """Asks for a workload's `Task`. Only an interpreter needs its shrinkable dimensions, which take time to find."""

    seeded: SeededWorkload
    platform: Platform
    finds_dimensions: bool


@dataclass(frozen=True)
class TaskRequest:
    """What every request about a traced workload holds."""

    task: Task
    platform: Platform


@dataclass(frozen=True)
class ExpectRequest(TaskRequest):
    """Asks for the reference's outputs at one shape. With `only_one_variant`, the first that is of use will do."""

    seeded: SeededWorkload
    sizes: Sizes
    only_one_variant: bool


@dataclass(frozen=True)
class DraftRequest(TaskRequest):
    """Asks for the kernels that rules can write from the reference."""

    seeded: SeededWorkload


@dataclass(frozen=True)
class TraceRequest(TaskRequest):
    """Asks for a JAX candidate's program at the full shape, and with `reduces` at some reduced shapes too."""

    source: str
    reduces: bool


@dataclass(frozen=True)
class AssessRequest(TaskRequest):
    """Asks what can be said of the full shape's program without the device."""

    program: Path


@dataclass(frozen=True)
class InterpretRequest(TaskRequest):
    """Asks for the outputs of `program`, which was traced at `sizes`, unless they take more than about `seconds`."""

    program: Path
    full_program: Path
    sizes: Sizes
    inputs_folder: Path
    variants: list[str]
    seconds: float


@dataclass(frozen=True)
class MeasureRequest(TaskRequest):
    """Asks for a program's outputs on the device, and if `is_timed` for its time on the first variant."""

    program: Path
    inputs_folder: Path
    variants: list[str]
    is_timed: bool


@dataclass(frozen=True)
class TimePairRequest(TaskRequest):
    """Asks for the time of `program` on the device, in turns with `rival_program`."""

    program: Path
    rival_program: Path
    inputs_folder: Path
    variant: str


@dataclass(frozen=True)
class CeilingsRequest:
    """Asks for a device's peak rates, with products in `dtype`."""

    dtype: str


@dataclass(frozen=True)
class ReferenceRun:
    """A run of a workload's reference, which any sound device can make."""

    task: Task
    inputs_folder: Path
    variant: str


@dataclass(frozen=True)
class HealthRequest:
    """Asks whether a device can still run a trivial kernel, and `reference` if there is one."""

    platform: Platform
    reference: ReferenceRun | None


@dataclass(frozen=True)
class FlydslTraceRequest(TaskRequest):
    """Asks for a FlyDSL candidate's program at one shape."""

    source: str
    sizes: Sizes


@dataclass(frozen=True)
class WorkgroupSample:
    """A random choice of workgroups to interpret.

    The places of all workgroups' stores are checked too, if that takes no more than `seconds_for_stores`.
    """

    seed: int
    seconds_for_stores: float


@dataclass(frozen=True)
class FlydslInterpretRequest(TaskRequest):
    """Asks for the outputs of `program`, which was traced at `sizes`, if it is the kernel that `full` describes."""

    program: Path
    sizes: Sizes
    inputs_folder: Path
    variants: list[str]
    full: SurveySummary
    sample: WorkgroupSample | None  # Without one, every workgroup runs.
