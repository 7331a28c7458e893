"""What the judge asks of a back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from maxagent.judge.children import Attempt
from maxagent.judge.program import Program
from maxagent.judge.result import Evidence
from maxagent.judge.task import Task
from maxagent.kernels.hardware import Ceilings
from maxagent.kernels.workload import Workload


@dataclass(frozen=True)
class Baseline:
    """The reference on this target. `seconds` is None where it is timed afresh beside each candidate."""

    ceilings: Ceilings
    folder: Path
    seconds: float | None = None


@dataclass(frozen=True)
class Execution:
    """A candidate's speed, and where its outputs for each input variant lie. Nobody has compared them yet."""

    program: Program
    seconds: float
    baseline_seconds: float
    outputs_folder: Path
    sizes: dict[int, int] = field(default_factory=dict)
    vmem_bytes: int | None = None
    notes: list[str] = field(default_factory=list)


class Target(ABC):
    name: str
    backend: str
    evidence: Evidence
    default_dtype: str
    description: str

    @abstractmethod
    def missing(self) -> str | None:
        """What must be installed first, and how."""

    @abstractmethod
    def prepare(self, workload: Workload, task: Task, folder: Path) -> Baseline:
        """Once per job. `folder` is empty, and lasts as long as the job."""

    @abstractmethod
    def execute(self, source: str, task: Task, baseline: Baseline, attempt: Attempt, *, check: bool) -> Execution:
        """Trace, compile and run a candidate, or raise `Rejected`. Outputs are needed only if `check`."""
