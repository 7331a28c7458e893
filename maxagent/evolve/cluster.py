"""Judging on a Ray cluster, in two stages: any node checks and estimates, and a device times the promising ones."""

import collections
import contextlib
import dataclasses
import functools
import math
import threading
from dataclasses import dataclass
from typing import Unpack

from maxagent.evidence import Basis, TimeSource
from maxagent.evolve.cluster_devices import ClusterDevices
from maxagent.evolve.evaluation import JudgeOptions, PendingResult
from maxagent.judge import CheckResult, Judge, Target, find_target, open_judge
from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.kernels.workload import Workload
from maxagent.sandbox import Outage, Pool, require_confinement

_PROMISING = 1.15  # An estimate within this factor of the best one earns a turn on a device.


@dataclass(frozen=True)
class JudgeSpec:
    """What a worker on another machine needs to open a judge of its own.

    With the `basis` "lowered", a worker leaves its libtpu unused, so that its estimates compare with the others'.
    """

    workload: Workload
    target: str
    timeout: float
    allow_unconfined: bool
    on_device: bool = False
    basis: Basis = "compiled"

    def evaluate(self, source: str, **options: Unpack[JudgeOptions]) -> CheckResult:
        """Judge a kernel. This runs in a Ray worker."""
        require_confinement(self.allow_unconfined)
        return _open_judge.for_spec(self).evaluate(source, **options)

    def target_here(self) -> Target:
        """The target as this task is to use it. Ray tells each task its devices, so it is found afresh for each."""
        target = find_target(self.target)
        if self.on_device and not target.has_device:
            raise Outage(f"The cluster's devices are not {target.name}. Give --target their kind.")
        return target if self.on_device else target.without_device(self.basis)


class _OpenJudge:
    """The one judge that a Ray worker keeps open between tasks, since opening one runs the reference."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._spec: JudgeSpec | None = None
        self._judge: Judge | None = None

    def for_spec(self, spec: JudgeSpec) -> Judge:
        target = spec.target_here()
        with self._lock:
            if self._judge is None or self._spec != spec:
                self._cleanup.close()
                self._judge = None  # In case the new one fails to open.
                self._judge = self._cleanup.enter_context(open_judge(spec.workload, target, spec.timeout))
                self._spec = spec
            return dataclasses.replace(self._judge, target=target)


_open_judge = _OpenJudge()


class ClusterEvaluator:
    """Judges on a cluster. It has no `devices` for a target that no node could have, or that every node has."""

    def __init__(self, judge: Judge, pool: Pool, spec: JudgeSpec, devices: ClusterDevices | None) -> None:
        self._judge = judge
        self._pool = pool
        self._spec = spec
        self._devices = devices
        # They are kept by basis, since a node that joins later may lack libtpu after all.
        self._best_estimates: dict[Basis, float] = collections.defaultdict(lambda: math.inf)
        self.width = pool.slots

    @property
    def time_source(self) -> TimeSource:
        """The source of the first stage's estimates, or "measured" if that stage gives none."""
        return self._spec.basis if self._judge.target.has_estimates else "measured"

    def start(self, source: str, **options: Unpack[JudgeOptions]) -> PendingResult:
        wait_for_estimate = self._pool.submit(functools.partial(self._spec.evaluate, **options), source)
        return lambda: self._second_stage(source, wait_for_estimate(), options)

    def _second_stage(self, source: str, estimate: CheckResult, options: JudgeOptions) -> CheckResult:
        """Time a kernel on a device if it is promising or is the winner. Otherwise its estimate stands."""
        if not self._devices or estimate.verdict != "correct":
            return estimate
        is_promising = self._compare_with_best(estimate)
        is_winner = "full_shape" in options
        if not is_promising and not is_winner:
            return estimate
        if not self._devices.is_offered(waits=is_winner):
            note = f"The cluster has no {self._devices.name} that JAX can drive, so this was not measured."
            return estimate.with_notes(note)
        on_device = dataclasses.replace(self._spec, on_device=True)
        measured = self._devices.measure(functools.partial(on_device.evaluate, seed=options.get("seed")), source)
        diagnosis: KernelDiagnosis = {
            **estimate.diagnosis,
            **measured.diagnosis,
            "estimated_ms": estimate.time_ms,
            "estimate_basis": estimate.basis,
        }
        return dataclasses.replace(measured, diagnosis=diagnosis, vmem_bytes=estimate.vmem_bytes)

    def _compare_with_best(self, estimate: CheckResult) -> bool:
        """Keep the best estimate up to date, and return whether this one is near it. One without a time may be."""
        if not estimate.time_ms:
            return True
        if not estimate.time_is_lower_bound:
            self._best_estimates[estimate.basis] = min(self._best_estimates[estimate.basis], estimate.time_ms)
        return estimate.time_ms <= _PROMISING * self._best_estimates[estimate.basis]
