"""Runs and results in words, which the terminal and the pages share."""

from collections.abc import Iterator, Mapping
from typing import Any

from maxagent.runs import KernelRun, Run, StoredResult
from maxagent.runs.results import describe_result_time, describe_verdict, is_unchecked


def describe_workload(run: Run) -> str:
    """What sets a run's workload apart from others of its name, such as "m=8 k=8 n=8 float32"."""
    if not isinstance(run, KernelRun) or not (workload := run.settings.get("workload")):
        return ""
    words = [f"{name}={size}" for name, size in workload["shape"].items()]
    if workload["dtype"]:
        words.append(workload["dtype"])
    if workload.get("grad"):
        words.append("with gradients")
    return " ".join(words)


def describe_figures(result: StoredResult) -> str:
    """A result's time, speed-up and share of the roofline in one line, or its verdict if it has no time."""
    if result["time_ms"] is None:
        return describe_verdict(result)
    speedup = f"{result['speedup']:.3g}× the baseline's speed, " if result["speedup"] else ""
    caveat = "; not checked" if is_unchecked(result) else ""
    return f"{describe_result_time(result)}; {speedup}{result['roofline_fraction']:.0%} of the roofline{caveat}"


def diagnosis_rows(diagnosis: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A heading and a text for each part of a diagnosis that is worth showing to a person."""
    if "time_shares" in diagnosis:
        yield "time goes to", ", ".join(f"{part} {share:.0%}" for part, share in diagnosis["time_shares"].items())
    elif "bound" in diagnosis:
        yield "bound by", str(diagnosis.get("limit", diagnosis["bound"]))
    if "unit_usage" in diagnosis:
        unit = diagnosis["busiest_unit"]
        spills = f"{diagnosis['spill_share']:.0%} of bundles spill or refill a register"
        yield "busiest unit", f"{unit}, at {diagnosis['unit_usage'][unit]:.0%}; {spills}"
    vmem, vmem_limit = diagnosis.get("vmem_bytes"), diagnosis.get("vmem_limit_bytes")
    if isinstance(vmem, int) and isinstance(vmem_limit, int):
        yield "VMEM", f"{vmem / 2**20:.1f} of {vmem_limit / 2**20:.0f} MiB"
    if "vgprs" in diagnosis:
        registers = "{vgprs} vector, {agprs} of them accumulators; {sgprs} scalar; {spilled_registers} spilled"
        yield "registers", registers.format_map(diagnosis)
        yield "occupancy", "{waves_per_simd:g} waves per SIMD, with {lds_bytes:,} bytes of LDS".format_map(diagnosis)
        yield "MFMAs", "{mfma_instructions} in the code, and {mfmas_per_wave:,} run by each wave".format_map(diagnosis)
    if "advice" in diagnosis:
        yield "advice", str(diagnosis["advice"])
