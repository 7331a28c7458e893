"""A TPU without the TPU: compiled by libtpu, checked in the interpreter, and estimated from the schedule."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

from maxagent.judge.children import Attempt, run_reference
from maxagent.judge.program import Program
from maxagent.judge.targets.base import Baseline, Execution, Target
from maxagent.judge.targets.tpu_schedule import dump_flags, read_schedule
from maxagent.judge.targets.tpu_time import program_seconds
from maxagent.judge.task import Task
from maxagent.kernels.hardware import TpuChip
from maxagent.kernels.workload import Workload

_CHILDREN = "maxagent.judge.tracing.on_tpu"


class TpuTarget(Target):
    backend = "tpu"
    evidence = "estimated"
    default_dtype = "bfloat16"

    def __init__(self, chip: TpuChip) -> None:
        self.chip = chip
        self.name = chip.name
        self.description = f"{chip.bf16_tflops:g} TFLOP/s, {chip.memory_gb_per_s:g} GB/s; compiled by libtpu"

    def missing(self) -> str | None:
        if importlib.util.find_spec("libtpu") is None:
            return "libtpu is not installed; install maxagent's `tpu` extra, or run `pip install 'jax[tpu]'`"
        return None

    def prepare(self, workload: Workload, task: Task, folder: Path) -> Baseline:
        arguments = {"workload": dataclasses.asdict(workload), "task": task.model_dump(mode="json"), "chip": self.name}
        report = run_reference(workload, f"{_CHILDREN}:prepare", arguments, folder, self._environment(folder))
        return Baseline(self.chip.ceilings(task.dtype), folder, self._seconds(report, task, folder))

    def execute(self, source: str, task: Task, baseline: Baseline, attempt: Attempt, *, check: bool) -> Execution:
        folder = attempt.new_folder("outputs")
        report = attempt.run(
            f"{_CHILDREN}:evaluate",
            {"source": source, "task": task.model_dump(mode="json"), "chip": self.name, "interpret": check},
            folder,
            readable=(task.inputs_folder,),
            environment=self._environment(folder),
        )
        program = Program(**report["program"])
        assert baseline.seconds is not None
        return Execution(
            program,
            self._seconds(report, task, folder),
            baseline.seconds,
            folder,
            sizes={int(size): int(smaller) for size, smaller in report.get("sizes", {}).items()},
            vmem_bytes=report["vmem_bytes"],
            notes=[f"The time is a lower bound: {spot}." for call in program.kernels for spot in call.blind_spots],
        )

    def _seconds(self, report: dict[str, Any], task: Task, folder: Path) -> float:
        program = Program(**report["program"])
        schedules = [read_schedule(folder, call.identity) for call in program.kernels]
        return program_seconds(program, schedules, report["xla_seconds"], self.chip, task)

    def _environment(self, folder: Path) -> dict[str, str]:
        return {
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_ACCELERATOR_TYPE": "v6e-1",  # Only quiets start-up; the topology decides the chip.
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_LOG_DIR": str(folder),
            "LIBTPU_INIT_ARGS": dump_flags(),
        }
