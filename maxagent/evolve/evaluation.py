"""Where candidates are judged: on this machine, or on a cluster whose devices get only the promising ones."""

import collections
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maxagent.evidence import TimeSource, time_source
from maxagent.evolve.cluster_devices import ClusterDevices
from maxagent.judge import CheckResult, Judge, Target, find_target, open_judge, without_the_chip
from maxagent.judge.protocol.result import Basis
from maxagent.judge.targets import libtpu as libtpu
from maxagent.kernels.hardware import TpuChip
from maxagent.kernels.workload import Workload
from maxagent.sandbox import Outage, Pool, require_confinement

_PROMISING = 1.15  # An estimate within this factor of the best one earns a turn on a device.

Pending = Callable[[], CheckResult]


class DirectEvaluator:
    """Starts the judge's children from this process, when the verdict is asked for."""

    width = 1

    def __init__(self, judge: Judge) -> None:
        self._judge, self.time_source = judge, time_source(judge.target.evidence, judge.target.basis)

    def start(self, source: str, **options: Any) -> Pending:
        return functools.partial(self._judge.evaluate, source, **options)


class LocalEvaluator:
    def __init__(self, judge: Judge, pool: Pool) -> None:
        self._judge, self._pool = judge, pool
        self._is_exclusive = judge.target.evidence == "measured"  # Two timings at once would slow each other down.
        self.time_source = time_source(judge.target.evidence, judge.target.basis)
        self.width = 1 if self._is_exclusive else pool.slots

    def start(self, source: str, **options: Any) -> Pending:
        """Calling what it returns waits for the verdict."""
        evaluate = functools.partial(self._judge.evaluate, **options)
        return self._pool.submit(evaluate, source, exclusive=self._is_exclusive)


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

    def evaluate(self, source: str, **options: Any) -> CheckResult:
        require_confinement(self.allow_unconfined)
        return _worker.judge(self).evaluate(source, **options)


class _Worker:
    """A worker's process keeps one judge open, since opening one runs the reference."""

    def __init__(self) -> None:
        self._lock, self._cleanup = threading.Lock(), contextlib.ExitStack()
        self._open: tuple[JudgeSpec, Judge] | None = None

    def judge(self, spec: JudgeSpec) -> Judge:
        target = find_target(spec.target)  # Afresh, since Ray tells each task its devices in the environment.
        if spec.on_device and target.evidence != "measured":
            raise Outage(f"The cluster's devices are not {target.name}. Give --target their kind.")
        if not spec.on_device and target.platform.chip:
            target = without_the_chip(target.name, target.platform.chip, spec.basis)
        with self._lock:
            if self._open is None or self._open[0] != spec:
                self._cleanup.close()
                self._open = None
                opened = open_judge(spec.workload, target, spec.timeout)
                self._open = spec, self._cleanup.enter_context(opened)
            return dataclasses.replace(self._open[1], target=target)


_worker = _Worker()


def basis_of_cluster(target: Target, pool: Pool) -> Basis:
    """How all of a cluster's nodes can judge for `target` without the chip."""
    chip = target.platform.chip
    if isinstance(chip, TpuChip):
        answers = pool.on_each_node(libtpu.is_installed) or [libtpu.is_installed()]  # It may have no workers yet.
        return "compiled" if all(answers) else "lowered"
    return without_the_chip(target.name, chip).basis if chip else target.basis


class ClusterEvaluator:
    """Without `devices`, the target is one that no node could have, or one that every node has."""

    def __init__(self, judge: Judge, pool: Pool, spec: JudgeSpec, devices: ClusterDevices | None) -> None:
        self._judge, self._pool, self._spec, self._devices = judge, pool, spec, devices
        # A node that joins later may lack libtpu after all.
        self._best_estimates: dict[Basis, float] = collections.defaultdict(lambda: math.inf)
        self.width = pool.slots

    @property
    def time_source(self) -> TimeSource:
        """That of the first stage's estimates, if it gives any."""
        target = self._judge.target
        has_estimates = target.platform.chip and without_the_chip(target.name, target.platform.chip).evidence
        return self._spec.basis if has_estimates else "measured"

    def start(self, source: str, **options: Any) -> Pending:
        first = self._pool.submit(functools.partial(self._spec.evaluate, **options), source)
        return functools.partial(
            self._finish, first, source, is_winner="full_shape" in options, seed=options.get("seed")
        )

    def _finish(self, first: Callable[[], CheckResult], source: str, is_winner: bool, seed: str | None) -> CheckResult:
        result = first()
        if not self._devices or result.verdict != "correct":
            return result
        if result.time_ms and not result.time_is_lower_bound:
            self._best_estimates[result.basis] = min(self._best_estimates[result.basis], result.time_ms)
        if not is_winner and result.time_ms and result.time_ms > _PROMISING * self._best_estimates[result.basis]:
            return result
        if not self._devices.is_offered(waits=is_winner):
            note = f"The cluster has no {self._devices.name} that JAX can drive, so this was not measured."
            return dataclasses.replace(result, notes=[*result.notes, note])
        on_device = dataclasses.replace(self._spec, on_device=True)
        measured = self._devices.measure(functools.partial(on_device.evaluate, seed=seed), source)
        facts = {
            **result.diagnosis,
            **measured.diagnosis,
            "estimated_ms": result.time_ms,
            "estimate_basis": result.basis,
        }
        return dataclasses.replace(measured, diagnosis=facts, vmem_bytes=result.vmem_bytes)


Evaluator = DirectEvaluator | LocalEvaluator | ClusterEvaluator
