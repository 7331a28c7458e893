"""Pallas lowered through XLA:CPU, and timed on this machine."""

import dataclasses
from pathlib import Path

from maxagent.judge.children import Attempt, run_reference
from maxagent.judge.program import Program
from maxagent.judge.targets.base import Baseline, Execution, Target
from maxagent.judge.task import Task
from maxagent.kernels.hardware import Ceilings
from maxagent.kernels.workload import Workload

_CHILDREN = "maxagent.judge.tracing.on_cpu"


class CpuTarget(Target):
    name = backend = "cpu"
    evidence = "measured"
    default_dtype = "float32"
    description = "Pallas through XLA:CPU, timed on this machine"

    def missing(self) -> None:
        return None

    def prepare(self, workload: Workload, task: Task, folder: Path) -> Baseline:
        arguments = {"workload": dataclasses.asdict(workload), "task": task.model_dump(mode="json")}
        return Baseline(Ceilings(**run_reference(workload, f"{_CHILDREN}:prepare", arguments, folder)), folder)

    def execute(self, source: str, task: Task, baseline: Baseline, attempt: Attempt, *, check: bool) -> Execution:
        known = task.model_dump(mode="json")
        exported, outputs = attempt.new_folder("exported"), attempt.new_folder("outputs")
        traced = attempt.run(f"{_CHILDREN}:export", {"source": source, "task": known}, exported)
        times = attempt.run(
            f"{_CHILDREN}:measure",
            {"task": known, "candidate_folder": str(exported), "baseline_folder": str(baseline.folder)},
            outputs,
            readable=(task.inputs_folder, exported, baseline.folder),
        )
        return Execution(Program(**traced["program"]), times["seconds"], times["baseline_seconds"], outputs)
