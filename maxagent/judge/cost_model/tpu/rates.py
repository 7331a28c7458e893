"""The rates that a TPU reaches in practice. They apply with and without libtpu, and `docs/speed.md` gives their fit."""

from dataclasses import dataclass

from maxagent.kernels.hardware import TpuChip

# The time from starting a copy to the arrival of its first byte.
DMA_LATENCY_SECONDS = 260e-9
# The share of cycles in which a busy core issues a bundle. It loses the rest to stalls that no schedule shows.
ISSUE_RATE = 0.88
# The share of the memory's published bandwidth that a stream of large copies gets.
BANDWIDTH_SHARE = 0.87


@dataclass(frozen=True)
class TpuRates:
    """How fast one device computes and moves data. A bundle is the instructions that a core issues in one cycle."""

    seconds_per_bundle: float
    bytes_per_second: float
    peak_flops_per_second: float
    link_bytes_per_second: float | None  # It is None if the hardware table does not give it.

    @classmethod
    def of(cls, chip: TpuChip, dtype: str) -> "TpuRates":
        """The rates of one of the chip's devices, with its peak for matrix products of `dtype`."""
        ceilings = chip.model_copy(update={"devices": 1}).ceilings(dtype)
        return cls(
            seconds_per_bundle=1e-9 / chip.clock_ghz / ISSUE_RATE,
            bytes_per_second=BANDWIDTH_SHARE * ceilings.bytes_per_second,
            peak_flops_per_second=ceilings.flops_per_second,
            link_bytes_per_second=BANDWIDTH_SHARE * chip.link_gb_per_s * 1e9 if chip.link_gb_per_s else None,
        )
