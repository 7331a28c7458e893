"""The time of a whole program on a TPU: its kernels one after another, and the XLA operations around them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from maxagent.judge.cost_model.tpu.fusions import XlaTime, longest_part
from maxagent.judge.cost_model.tpu.pipeline import KernelSummary, kernel_seconds
from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, TpuRates
from maxagent.judge.protocol.diagnosis import Bound, KernelDiagnosis
from maxagent.kernels.hardware import TpuChip


@dataclass(frozen=True)
class TpuEstimate:
    """A program's estimated time. `parts` splits it by what sets the pace, and `blind_spots` says what it omits."""

    parts: dict[Bound, float]
    bound: Bound
    blind_spots: set[str]
    longest_kernel: KernelSummary | None

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def diagnosis(self) -> KernelDiagnosis:
        """The JSON that goes into a verdict's `diagnosis`, whose keys `docs/judge.md` lists."""
        shares: dict[str, float] = {
            bound: round(seconds / self.seconds, 3) for bound, seconds in self.parts.items() if seconds
        }
        diagnosis: KernelDiagnosis = {"bound": self.bound, "time_shares": shares}
        if self.longest_kernel is None:
            return diagnosis
        diagnosis["grid_steps"] = self.longest_kernel.grid_steps
        if usage := self.longest_kernel.compute.usage:
            diagnosis |= {
                "busiest_unit": usage.busiest_unit,
                "unit_usage": usage.shares,
                "spill_share": usage.spill_share,
            }
        return diagnosis


def estimate_program(
    kernels: Sequence[KernelSummary],
    xla: XlaTime,
    output_bytes: int,
    blind_spots: set[str],
    chip: TpuChip,
    rates: TpuRates,
) -> TpuEstimate:
    """Add up a program's time. `blind_spots` are those that are known before any part of it is timed."""
    parts: dict[Bound, float] = collections.defaultdict(float)
    parts["xla"], parts["links"] = xla.seconds - xla.link_seconds, xla.link_seconds
    blind_spots = blind_spots | xla.blind_spots

    longest_kernel, longest_seconds = None, 0.0
    for kernel in kernels:
        one_run = kernel_seconds(kernel, rates, chip.cores)
        for bound, seconds in one_run.items():
            parts[bound] += kernel.runs_per_device * seconds
        blind_spots |= kernel.compute.blind_spots
        all_runs_seconds = kernel.runs_per_device * sum(one_run.values())
        if all_runs_seconds > longest_seconds:
            longest_kernel, longest_seconds = kernel, all_runs_seconds

    # Even a program that XLA folds away must write its outputs.
    writing_seconds = output_bytes / chip.devices / rates.bytes_per_second
    least_seconds = max(writing_seconds, xla.traffic_seconds) + DMA_LATENCY_SECONDS
    parts["memory"] += max(0.0, least_seconds - sum(parts.values()))

    longest = longest_part(parts)
    return TpuEstimate(parts, xla.bound if longest == "xla" else longest, blind_spots, longest_kernel)
