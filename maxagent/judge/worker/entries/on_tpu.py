"""The children that assess a traced program for a TPU that is not there: by lowering it, or by compiling it too."""

from maxagent.judge.cost_model.tpu.program import TpuEstimate
from maxagent.judge.protocol.replies import Assessment, UnusableTopology
from maxagent.judge.protocol.requests import AssessRequest
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs, slices
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.libtpu import compiling
from maxagent.judge.worker.shrinking.reduced_shapes import interpretation_seconds
from maxagent.judge.worker.tpu import lowering, rules
from maxagent.judge.worker.tpu.estimation import estimate_from_jaxpr
from maxagent.kernels.hardware import TpuChip


def assess_lowered(request: AssessRequest) -> Assessment:
    """Lower the program with JAX alone, hold it to the rules that stand in for the compiler, and estimate its time."""
    task, chip = request.task, request.platform.chip
    assert isinstance(chip, TpuChip)
    slices.simulate(chip.devices)
    with jaxprs.as_chip(request.platform):
        program = admission.load(request.program, task, task.full, request.platform, task.known_inputs())
        with stage("lowering", "invalid", admission.first_kernel_line(program)):
            lowering.lower(program, task.full, chip)
        vmem_bytes = rules.enforce(program, chip)
        estimate = estimate_from_jaxpr(program, chip, task)
    return _assessment(program, task, chip, estimate, vmem_bytes)


def assess_compiled(request: AssessRequest) -> Assessment | UnusableTopology:
    """Compile the program with libtpu, and estimate its time from the schedule that the compiler dumps."""
    task, chip = request.task, request.platform.chip
    assert isinstance(chip, TpuChip)
    slices.simulate(chip.devices)
    try:
        devices = compiling.devices_of(chip)
    except compiling.BadTopology as error:
        return UnusableTopology(problem=str(error))
    with jaxprs.as_chip(request.platform):
        program = admission.load(request.program, task, task.full, request.platform, task.known_inputs())
        with stage("compile", "invalid", admission.first_kernel_line(program)):
            compiled = compiling.compile_program(program, task, devices, _vmem_limit(program, chip))
    return _assessment(program, task, chip, compiled.estimate(program, chip, task), compiled.vmem_bytes)


def _vmem_limit(program: ProgramSummary, chip: TpuChip) -> int | None:
    """The most VMEM that any of the program's kernels may use, or None if it has no kernels."""
    return max((admission.vmem_limit(call.vmem_limit_bytes, chip) for call in program.kernels), default=None)


def _assessment(
    program: ProgramSummary, task: Task, chip: TpuChip, estimate: TpuEstimate, vmem_bytes: int | None
) -> Assessment:
    return Assessment(
        seconds=estimate.seconds,
        blind_spots=sorted(estimate.blind_spots),
        vmem_bytes=vmem_bytes,
        diagnosis={**estimate.diagnosis, "vmem_bytes": vmem_bytes, "vmem_limit_bytes": _vmem_limit(program, chip)},
        flops=program.flops,
        kernel_shares=program.kernel_shares(task.traced_flops),
        interpretation_seconds=interpretation_seconds(program, task.full),
    )
