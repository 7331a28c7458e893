"""The children that assess a traced program for a TPU that is not there: by lowering it, or by compiling it too."""

from typing import Any

from maxagent.judge.cost_model.tpu.program import TpuEstimate
from maxagent.judge.protocol.result import reports_rejection
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.targets.base import Assessment
from maxagent.judge.targets.libtpu import BAD_TOPOLOGY
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs, slices
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.libtpu import compiling
from maxagent.judge.worker.shrinking.reduced_shapes import interpretation_seconds
from maxagent.judge.worker.tpu import lowering, rules
from maxagent.judge.worker.tpu.estimation import estimate_from_jaxpr
from maxagent.kernels.hardware import TpuChip


@reports_rejection
def assess_lowered(program: str, task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    known, target = Task(**task), Platform(**platform)
    chip = target.chip
    assert isinstance(chip, TpuChip)
    slices.simulate(chip.devices)
    with jaxprs.as_chip(target):
        loaded = admission.load(program, known, known.full, target, known.known_inputs())
        with stage("lowering", "invalid", admission.first_kernel_line(loaded)):
            lowering.lower(loaded, known.full, chip)
        vmem_bytes = rules.enforce(loaded, chip)
        estimate = estimate_from_jaxpr(loaded, chip, known)
    return _report(loaded, known, chip, estimate, vmem_bytes)


@reports_rejection
def assess_compiled(program: str, task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    known, target = Task(**task), Platform(**platform)
    chip = target.chip
    assert isinstance(chip, TpuChip)
    slices.simulate(chip.devices)
    try:
        devices = compiling.devices_of(chip)
    except compiling.BadTopology as error:
        return {BAD_TOPOLOGY: str(error)}
    with jaxprs.as_chip(target):
        loaded = admission.load(program, known, known.full, target, known.known_inputs())
        with stage("compile", "invalid", admission.first_kernel_line(loaded)):
            compiled = compiling.compile_program(loaded, known, devices, _vmem_limit(loaded, chip))
    return _report(loaded, known, chip, compiled.estimate(loaded, chip, known), compiled.vmem_bytes)


def _vmem_limit(program: ProgramSummary, chip: TpuChip) -> int | None:
    return max((admission.vmem_limit(call.vmem_limit_bytes, chip) for call in program.kernels), default=None)


def _report(
    program: ProgramSummary, task: Task, chip: TpuChip, estimate: TpuEstimate, vmem_bytes: int | None
) -> dict[str, Any]:
    return Assessment(
        seconds=estimate.seconds,
        blind_spots=sorted(estimate.blind_spots),
        vmem_bytes=vmem_bytes,
        diagnosis={**estimate.diagnosis, "vmem_bytes": vmem_bytes, "vmem_limit_bytes": _vmem_limit(program, chip)},
        flops=program.flops,
        kernel_shares=program.kernel_shares(task.traced_flops),
        interpretation_seconds=interpretation_seconds(program, task.full),
    ).model_dump(mode="json")
