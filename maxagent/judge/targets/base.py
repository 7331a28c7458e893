"""What maxagent asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evidence import Basis, Evidence, TimeSource, time_source
from maxagent.judge import entries
from maxagent.judge.cache import VerdictCache
from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.checks.reference_outputs import Coverage
from maxagent.judge.children import ChildRunner, run_reference
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.languages import Language
from maxagent.judge.protocol.quick_compile import QUICK_COMPILE_ENVIRONMENT
from maxagent.judge.protocol.replies import Assessment, Drafts
from maxagent.judge.protocol.requests import DraftRequest
from maxagent.judge.protocol.result import CheckResult
from maxagent.judge.protocol.task import Platform, SeededWorkload, Task
from maxagent.judge.scoring import Baseline
from maxagent.judge.submission import Submission
from maxagent.kernels.hardware import Ceilings
from maxagent.kernels.workload import Workload

# Put after a reference, this makes a kernel of it.
_RETURN_ZEROS = """
import jax as _jax
_reference = workload
workload = lambda *inputs: _jax.tree.map(_jax.numpy.zeros_like, _reference(*inputs))
"""


class Examination(NamedTuple):
    """What a target has found out about a kernel that it did not reject."""

    assessment: Assessment
    coverage: Coverage


class Target(ABC):
    """A chip, and the way in which kernels for it are judged on this machine.

    The defaults suit a back end whose kernels are written in JAX. A target is pickled and sent to Ray's workers, which
    get none of the user's environment variables, so it reads those when it is made.
    """

    evidence: Evidence | None  # Where its times come from. Without any, it gives no times.
    basis: Basis = "compiled"
    language: Language = "JAX"  # That of its kernels. A workload is in JAX on every target.
    default_dtype = "bfloat16"

    def __init__(self, name: str, platform: Platform, description: str) -> None:
        self.name = name
        self.platform = platform
        self.description = description
        self.backend: str = platform.chip.backend if platform.chip else "cpu"  # It picks a built-in's shape and seed.

    # What it can do here.

    @property
    def has_device(self) -> bool:
        """Whether kernels run, and are timed, on a device of this machine."""
        return self.evidence == "measured"

    @property
    def gives_times(self) -> bool:
        return self.evidence is not None

    @property
    def time_source(self) -> TimeSource:
        return time_source(self.evidence, self.basis)

    def missing(self) -> str | None:
        """What must be installed first, and how, or None if the target can be used."""
        return None

    def require_support(self, workload: Workload) -> None:
        """Raise `InputError` if kernels for this workload cannot be judged here. In JAX, all can."""
        return None

    # The steps of the pipeline, in their order.

    @abstractmethod
    def trace_reference(self, seeded: SeededWorkload, folder: Path) -> Task:
        """Trace a workload's reference into `folder`. Raises `InputError`."""

    @abstractmethod
    def submit(self, source: str, runner: ChildRunner, task: Task, *, will_check: bool) -> Submission:
        """Trace a kernel's source. `will_check` says whether its outputs will be checked. Raises `Rejected`."""

    @abstractmethod
    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        """The peak rates of the roofline. `folder` lasts as long as the job, and all its workers share it."""

    @abstractmethod
    def examine(self, submission: Submission, oracle: Oracle, options: CheckOptions) -> Examination:
        """Compile, check and time a traced kernel. Raises `Rejected`."""

    def estimate_baseline(self, oracle: Oracle, cache: VerdictCache) -> Baseline | None:
        """The reference's estimated time, or None if the target makes no estimates."""
        return None

    def time_in_turns(self, submission: Submission, rival: Submission, oracle: Oracle) -> PairedTiming | None:
        """A kernel's time, with `rival` as its baseline and within the rival's time limit. None without a device."""
        return None

    def would_repeat_times(self, result: CheckResult) -> bool:
        """Whether the same programs would get the times in `result` again, so that it may be cached."""
        return False

    # What a search needs.

    @property
    def has_vmem(self) -> bool:
        """Whether its kernels' blocks are pipelined through VMEM, as a TPU's are."""
        return self.platform.name == "tpu"

    def kernel_of_zeros(self, workload: Workload) -> str | None:
        """The source of a kernel that returns zeros, with which a judge tests itself, if one can be written."""
        return workload.source + _RETURN_ZEROS

    def draft_kernels(self, oracle: Oracle) -> Drafts:
        """The kernels that rules can write from the reference."""
        if self.platform.devices > 1:
            return Drafts(reason="the drafter writes kernels for one device only")
        request = DraftRequest(oracle.task, self.platform, oracle.seeded)
        name, readable = oracle.seeded.workload.name, (oracle.task.folder,)
        with sandbox.scratch_folder() as scratch:
            return run_reference(entries.draft_kernels, request, scratch, workload_name=name, readable=readable)

    def without_device(self, at_most: Basis = "compiled") -> "Target":
        """The target as a machine without the chip judges for it. With "lowered", a compiler is left unused.

        A target that is in no table, such as the CPU, has no such form, and gives itself.
        """
        return self

    @property
    def has_estimates(self) -> bool:
        """Whether a machine without the chip can estimate times for it."""
        return self.without_device().evidence == "estimated"

    @property
    def is_detectable(self) -> bool:
        """Whether `is_present` could find its chip on some machine, such as a node of a cluster."""
        return False

    def basis_on_cluster(self, pool: sandbox.Pool) -> Basis:
        """How all of a cluster's nodes can judge for this target without the chip."""
        return self.without_device().basis

    # What a profile of a whole model needs.

    def require_xla(self) -> None:
        """Raise `InputError` unless XLA's time for a whole model can be measured or estimated here."""
        if self.language != "JAX" or not self.gives_times:
            raise InputError(f"XLA cannot compile for {self.name} on this machine. Give --target cpu or a TPU.")

    def confined_environment(self) -> Mapping[str, str]:
        """The environment variables that a confined child needs to compile or time a program for this target."""
        return QUICK_COMPILE_ENVIRONMENT  # Only the `cpu` target times anything in such a child.
