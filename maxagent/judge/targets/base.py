"""What the judge asks of a back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from maxagent.judge.children import ChildRunner
from maxagent.judge.correctness.reference_outputs import Checked, Oracle
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.protocol.result import Basis, Evidence
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.submission import Submission
from maxagent.kernels.hardware import Ceilings

TIMED_OUTPUTS = "timed"  # The name under which a timed executable's outputs are written.

FULL_SHAPE_SECONDS = 600.0  # What a check at the full shape may take, by our estimate, beyond the time limit.

QUICK_SECONDS = 15.0  # What it may take when it is wanted only "if quick".
RUNS_OF_THE_REFERENCE = 3  # For each variant: as it is, at a higher precision, and on nudged inputs.
FullShape = bool | Literal["if quick"]


class Assessment(BaseModel):
    """What a back end finds out about a program at the full shape. With `blind_spots`, its time is a lower bound."""

    flops: float
    kernel_shares: dict[str, float]
    interpretation_seconds: float = 0.0
    seconds: float | None = None
    baseline_seconds: float | None = None
    seconds_interval: tuple[float, float] | None = None
    speedup_interval: tuple[float, float] | None = None
    blind_spots: list[str] = []
    vmem_bytes: int | None = None
    diagnosis: dict[str, Any] = {}
    notes: list[str] = []


@dataclass(frozen=True)
class CheckOptions:
    oracle: Oracle
    checks: bool = True
    full_shape: FullShape = False
    with_baseline: bool = True
    full_shape_seconds: float = FULL_SHAPE_SECONDS
    seed: str | None = None


class Target(ABC):
    """`backend` chooses a built-in workload's shapes and seed. Without `evidence`, a target gives no times.

    Unless it `takes_jax`, its kernels are in another language, so the reference cannot stand in as one.
    """

    name: str
    backend: str
    platform: Platform
    evidence: Evidence | None
    basis: Basis = "compiled"
    description: str
    takes_jax = True

    @property
    def default_dtype(self) -> str:
        return "float32" if self.platform.name == "cpu" else "bfloat16"

    @property
    def interprets(self) -> bool:
        return self.evidence != "measured"

    def submit(self, source: str, attempt: ChildRunner, task: Task, *, reduces: bool) -> Submission:
        """Trace a kernel's source, or raise `Rejected`."""
        return Submission.traced(source, attempt, task, self.platform, reduces=reduces)

    @abstractmethod
    def missing(self) -> str | None:
        """What must be installed first, and how."""

    @abstractmethod
    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        """`folder` lasts as long as the job, and all its workers share it."""

    @abstractmethod
    def examine(self, submission: Submission, request: CheckOptions) -> tuple[Assessment, Checked]:
        """Compile, check and time a candidate, or raise `Rejected`."""

    def time_in_turns(self, submission: Submission, rival: Submission, key: Oracle) -> PairedTiming | None:
        """A candidate's time, with `rival` as its baseline and within the rival's time limit. None without a device."""
        return None
