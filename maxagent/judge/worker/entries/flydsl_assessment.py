"""The child that compiles a recorded FlyDSL program for an AMD GPU, and estimates its time without the GPU."""

from maxagent.judge.cost_model.amd import timing
from maxagent.judge.protocol.diagnosis import Bound, KernelDiagnosis
from maxagent.judge.protocol.flydsl_program import Fill
from maxagent.judge.protocol.replies import Assessment, FlydslAssessment
from maxagent.judge.protocol.requests import AssessRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.entries.flydsl_loading import amd_chip_of, load, reject_errors
from maxagent.judge.worker.flydsl import compiled
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.flydsl.survey import summarise_survey

# Every other limit is one of memory.
_BOUND_OF_LIMIT: dict[timing.Limit, Bound] = {"MFMA": "compute", "VALU": "compute", "latency": "latency"}


def assess(request: AssessRequest) -> FlydslAssessment:
    """Compile the full shape's program, survey a sample of its workgroups, and estimate its time."""
    task, chip = request.task, amd_chip_of(request.platform)
    lowered = load(request.program, task.full, chip)
    with stage("compile", "invalid", chip):
        assembled = lowered.assemble()
    with stage("survey", "unverified", chip):
        known = zip(task.known_inputs(), task.full.inputs, strict=True)
        inputs = [compiled.stand_in(spec) if array is None else array for array, spec in known]
        survey = lowered.run(inputs, compiled.SURVEY)
        launches = compiled.launches(assembled, survey, chip)
        if not launches:
            raise Rejected("invalid", "its @flyc.jit function launches no kernel")
        reject_errors(survey.trusted)
        summary = summarise_survey(lowered.program, lowered.modules, survey, task.full)

    estimates = [timing.estimate_launch(launch.kernel, launch.tally.summary(), chip) for launch in launches]
    fills = [step for step in lowered.program.steps if isinstance(step, Fill)]
    fill_seconds = sum(timing.fill_seconds(lowered.program.buffers[fill.buffer], chip) for fill in fills)
    has_uncounted_loop = any(estimate.has_uncounted_loop for estimate in estimates)
    longest = max(range(len(launches)), key=lambda index: estimates[index].seconds)
    assessment = Assessment(
        flops=summary.flops,
        kernel_shares={"compute": 1, "memory": 1},
        seconds=sum(estimate.seconds for estimate in estimates) + fill_seconds,
        blind_spots=["a loop without memory accesses has no count of its own"] if has_uncounted_loop else [],
        diagnosis=_diagnosis(launches[longest], estimates[longest]),
    )
    return FlydslAssessment(assessment=assessment, survey=summary)


def _diagnosis(launch: compiled.CompiledLaunch, estimate: timing.LaunchEstimate) -> KernelDiagnosis:
    kernel, summary = launch.kernel, launch.tally.summary()
    tightest = max(estimate.limits, key=lambda limit: estimate.limits[limit])
    return {
        "kernel": launch.tally.launch.kernel_name,
        "bound": _BOUND_OF_LIMIT.get(tightest, "memory"),
        "limit": tightest,
        "limit_shares": {limit: round(seconds / estimate.seconds, 3) for limit, seconds in estimate.limits.items()},
        "workgroups": summary.workgroups,
        "vgprs": kernel.vgprs,
        "agprs": kernel.agprs,
        "sgprs": kernel.sgprs,
        "lds_bytes": launch.lds_bytes,
        "spilled_registers": kernel.spills,
        "waves_per_simd": estimate.waves_per_simd,
        "mfma_instructions": kernel.code.count("mfma"),
        "mfmas_per_wave": round(summary.per_wave.mfmas),
    }
