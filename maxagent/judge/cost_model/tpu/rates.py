"""How fast a TPU really goes. These are all of the time model's fitted constants; `docs/speed.md` gives the fit."""

from dataclasses import dataclass

from maxagent.kernels.hardware import TpuChip

# From starting a copy to its first byte.
DMA_LATENCY_SECONDS = 260e-9
# The share of cycles in which a busy core issues a bundle. It loses the rest to stalls that no schedule shows.
ISSUE_RATE = 0.88
# The share of the memory's published bandwidth that a stream of large copies gets.
BANDWIDTH_SHARE = 0.87


@dataclass(frozen=True)
class TpuRates:
    seconds_per_bundle: float
    bytes_per_second: float
    peak_flops_per_second: float
    link_bytes_per_second: float | None

    @classmethod
    def of(cls, chip: TpuChip, dtype: str) -> "TpuRates":
        """Of one device."""
        ceilings = chip.model_copy(update={"devices": 1}).ceilings(dtype)
        link = chip.link_gb_per_s and BANDWIDTH_SHARE * chip.link_gb_per_s * 1e9
        bundle = 1e-9 / chip.clock_ghz / ISSUE_RATE
        return cls(bundle, BANDWIDTH_SHARE * ceilings.bytes_per_second, ceilings.flops_per_second, link)
