"""From what a back end found to the figures and the diagnosis of a verdict."""

from typing import Any

from maxagent.judge.protocol.task import Task
from maxagent.judge.targets.base import Assessment
from maxagent.kernels.hardware import Ceilings

_NEAR_THE_ROOFLINE = 0.8
_HEAVY_SPILLING = 0.3
_UNITS = {
    "MXU": "the matrix units are the busiest; give them more work per step, or skip work that is masked",
    "VALU": "the vector units are the busiest; do less arithmetic per element, or do it outside the inner loop",
    "EUP": "exponentials and divisions are the limit; compute fewer, or multiply by a reciprocal",
    "XLU": "transposes and reductions across lanes are the limit; reduce along rows, or only once at the end",
    "VPOP": "collecting results from the matrix and transcendental units is the limit; try longer contractions",
    "VLOAD": "loads from VMEM are the limit; work in tiles that stay in registers",
    "VSTORE": "stores to VMEM are the limit; accumulate over more work between stores",
    "SALU": "scalar work is the limit; make fewer, larger copies and steps",
}
_AMD_LIMITS = {
    "MFMA": "the matrix units are the limit; use a wider instruction or a narrower type, or skip masked work",
    "VALU": "vector arithmetic is the limit; compute indices and conversions outside the inner loop",
    "LDS": "LDS is the limit; pad or swizzle its rows against bank conflicts, and give each wave a larger tile",
    "cache": "traffic from the caches is the limit; use larger tiles, and loads of 16 adjacent bytes",
    "memory": "memory traffic is the limit; read and write each tensor only once",
    "latency": "waves wait for their loads; fetch the next tile early, or fit more waves by using fewer registers",
}


def figures(task: Task, ceilings: Ceilings, assessment: Assessment) -> dict[str, Any]:
    """Fields of a `CheckResult`."""
    roofline = ceilings.seconds(task.flops, task.least_bytes)
    bound = "compute" if ceilings.is_compute_bound(task.flops, task.least_bytes) else "memory"
    seconds, baseline = assessment.seconds, assessment.baseline_seconds
    notes = [*assessment.notes, *(f"The time is a lower bound: {spot}." for spot in assessment.blind_spots)]
    diagnosis = {
        "roofline_bound": bound,
        **{key: fact for key, fact in assessment.diagnosis.items() if fact is not None},
    }
    found = {
        "roofline_ms": 1e3 * roofline,
        "roofline": {
            "flops": task.flops,
            "bytes": task.least_bytes,
            "peak_flops_per_second": ceilings.flops_per_second,
            "peak_bytes_per_second": ceilings.bytes_per_second,
        },
        "kernel_share": assessment.kernel_shares[bound],
        "flops_source": task.flops_source,
        "vmem_bytes": assessment.vmem_bytes,
        "notes": notes,
        "diagnosis": diagnosis,
    }
    if seconds is None:
        return found
    if seconds < roofline:
        notes.append("Faster than the roofline: it may skip work that the workload counts, or run from cache.")
    diagnosis.setdefault("bound", bound)
    if advice := _advice(diagnosis, roofline / seconds):
        diagnosis["advice"] = f"{advice[0].upper()}{advice[1:]}."
    return found | {
        "time_ms": 1e3 * seconds,
        "baseline_ms": baseline and 1e3 * baseline,
        "speedup": baseline and baseline / seconds,
        "roofline_fraction": roofline / seconds,
        "time_is_lower_bound": bool(assessment.blind_spots),
        "time_interval_ms": assessment.seconds_interval and [1e3 * end for end in assessment.seconds_interval],
        "speedup_interval": assessment.speedup_interval and list(assessment.speedup_interval),
    }


def _advice(diagnosis: dict[str, Any], roofline_fraction: float) -> str | None:
    shares = diagnosis.get("time_shares")
    if roofline_fraction > _NEAR_THE_ROOFLINE:
        return "it is near the roofline, and only doing less work would gain much"
    if diagnosis.get("spilled_registers"):
        return "registers spill to memory; give each wave a smaller tile"
    if not shares:
        return _AMD_LIMITS.get(diagnosis.get("limit", ""))
    if shares.get("xla", 0) > 0.5:
        return "most of the time goes to operations outside any kernel; fuse them into one"
    if diagnosis["bound"] == "links":
        return "transfers between devices are the limit; send fewer bytes, or a narrower type"
    if diagnosis["bound"] == "latency":
        return "steps wait for small copies to start; use larger blocks, or start copies earlier"
    if diagnosis["bound"] == "memory":
        return "memory traffic is the limit; use blocks and a grid order that fetch each operand less often"
    if diagnosis.get("spill_share", 0) > _HEAVY_SPILLING and diagnosis.get("busiest_unit") != "MXU":
        return "registers spill to VMEM; work through each block in smaller tiles"
    return _UNITS.get(diagnosis.get("busiest_unit", ""))
