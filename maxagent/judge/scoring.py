"""From what a back end found to the figures and the diagnosis of a verdict."""

import dataclasses
from dataclasses import dataclass
from typing import cast

from maxagent.judge.protocol.diagnosis import KernelDiagnosis, RooflineBound
from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.result import CheckResult, Roofline
from maxagent.judge.protocol.task import Task
from maxagent.kernels.hardware import Ceilings

_NEAR_THE_ROOFLINE = 0.8
_HEAVY_SPILLING = 0.3
_TPU_UNIT_ADVICE = {
    "MXU": "the matrix units are the busiest; give them more work per step, or skip work that is masked",
    "VALU": "the vector units are the busiest; do less arithmetic per element, or do it outside the inner loop",
    "EUP": "exponentials and divisions are the limit; compute fewer, or multiply by a reciprocal",
    "XLU": "transposes and reductions across lanes are the limit; reduce along rows, or only once at the end",
    "VPOP": "collecting results from the matrix and transcendental units is the limit; try longer contractions",
    "VLOAD": "loads from VMEM are the limit; work in tiles that stay in registers",
    "VSTORE": "stores to VMEM are the limit; accumulate over more work between stores",
    "SALU": "scalar work is the limit; make fewer, larger copies and steps",
}
_AMD_LIMIT_ADVICE = {
    "MFMA": "the matrix units are the limit; use a wider instruction or a narrower type, or skip masked work",
    "VALU": "vector arithmetic is the limit; compute indices and conversions outside the inner loop",
    "LDS": "LDS is the limit; pad or swizzle its rows against bank conflicts, and give each wave a larger tile",
    "cache": "traffic from the caches is the limit; use larger tiles, and loads of 16 adjacent bytes",
    "memory": "memory traffic is the limit; read and write each tensor only once",
    "latency": "waves wait for their loads; fetch the next tile early, or fit more waves by using fewer registers",
}


@dataclass(frozen=True)
class Baseline:
    """The reference's estimated time under XLA, if it has one, and notes on it."""

    seconds: float | None
    notes: list[str]


def with_baseline(assessment: Assessment, baseline: Baseline) -> Assessment:
    """A copy of a kernel's assessment that also has the time against which its speed-up is taken."""
    notes = [*assessment.notes, *baseline.notes]
    return assessment.model_copy(update={"baseline_seconds": baseline.seconds, "notes": notes})


def with_figures(result: CheckResult, task: Task, ceilings: Ceilings, assessment: Assessment) -> CheckResult:
    """A copy of a verdict with its roofline, notes and diagnosis, and with its times if the target gives any."""
    roofline_seconds = ceilings.seconds(task.flops, task.least_bytes)
    bound: RooflineBound = "compute" if ceilings.is_compute_bound(task.flops, task.least_bytes) else "memory"
    facts = cast(KernelDiagnosis, {key: fact for key, fact in assessment.diagnosis.items() if fact is not None})
    result = dataclasses.replace(
        result,
        roofline_ms=1e3 * roofline_seconds,
        roofline=Roofline(
            flops=task.flops,
            bytes=task.least_bytes,
            peak_flops_per_second=ceilings.flops_per_second,
            peak_bytes_per_second=ceilings.bytes_per_second,
        ),
        kernel_share=assessment.kernel_shares[bound],
        flops_source=task.flops_source,
        vmem_bytes=assessment.vmem_bytes,
        notes=[*assessment.notes, *(f"The time is a lower bound: {spot}." for spot in assessment.blind_spots)],
        diagnosis={"roofline_bound": bound, **facts},
    )
    if assessment.seconds is None:
        return result
    return _with_times(result, assessment, assessment.seconds, roofline_seconds)


def _with_times(result: CheckResult, assessment: Assessment, seconds: float, roofline_seconds: float) -> CheckResult:
    if seconds < roofline_seconds:
        result = result.with_notes(
            "Faster than the roofline: it may skip work that the workload counts, or run from cache."
        )
    roofline_fraction = roofline_seconds / seconds
    diagnosis = result.diagnosis.copy()
    diagnosis.setdefault("bound", diagnosis["roofline_bound"])
    if advice := _advice(diagnosis, roofline_fraction):
        diagnosis["advice"] = f"{advice[0].upper()}{advice[1:]}."
    baseline, interval = assessment.baseline_seconds, assessment.seconds_interval
    return dataclasses.replace(
        result,
        time_ms=1e3 * seconds,
        baseline_ms=None if baseline is None else 1e3 * baseline,
        speedup=None if baseline is None else baseline / seconds,
        roofline_fraction=roofline_fraction,
        time_is_lower_bound=bool(assessment.blind_spots),
        time_interval_ms=[1e3 * end for end in interval] if interval else None,
        speedup_interval=list(assessment.speedup_interval) if assessment.speedup_interval else None,
        diagnosis=diagnosis,
    )


def _advice(diagnosis: KernelDiagnosis, roofline_fraction: float) -> str | None:
    """What to try next, if the diagnosis shows what limits the kernel."""
    if roofline_fraction > _NEAR_THE_ROOFLINE:
        return "it is near the roofline, and only doing less work would gain much"
    if diagnosis.get("spilled_registers"):
        return "registers spill to memory; give each wave a smaller tile"
    if diagnosis.get("time_shares"):
        return _tpu_advice(diagnosis)
    return _AMD_LIMIT_ADVICE.get(diagnosis.get("limit", ""))


def _tpu_advice(diagnosis: KernelDiagnosis) -> str | None:
    if diagnosis["time_shares"].get("xla", 0) > 0.5:
        return "most of the time goes to operations outside any kernel; fuse them into one"
    if diagnosis["bound"] == "links":
        return "transfers between devices are the limit; send fewer bytes, or a narrower type"
    if diagnosis["bound"] == "latency":
        return "steps wait for small copies to start; use larger blocks, or start copies earlier"
    if diagnosis["bound"] == "memory":
        return "memory traffic is the limit; use blocks and a grid order that fetch each operand less often"
    if diagnosis.get("spill_share", 0) > _HEAVY_SPILLING and diagnosis.get("busiest_unit") != "MXU":
        return "registers spill to VMEM; work through each block in smaller tiles"
    return _TPU_UNIT_ADVICE.get(diagnosis.get("busiest_unit", ""))
