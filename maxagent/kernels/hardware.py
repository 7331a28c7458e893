"""The table of chips in `hardware.toml`."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Ceilings:
    """The two lines of a roofline."""

    flops_per_second: float
    bytes_per_second: float

    def seconds(self, flops: float, moved_bytes: float) -> float:
        return max(flops / self.flops_per_second, moved_bytes / self.bytes_per_second)

    def is_compute_bound(self, flops: float, moved_bytes: float) -> bool:
        return flops / self.flops_per_second >= moved_bytes / self.bytes_per_second


@dataclass(frozen=True)
class TpuChip:
    name: str
    topology: str
    cores: int
    clock_ghz: float
    bf16_tflops: float
    fp8_tflops: float
    memory_gb_per_s: float
    vmem_mib: int
    scoped_vmem_mib: int

    def ceilings(self, dtype: str) -> Ceilings:
        """float32 gets the bfloat16 peak, since at default precision a TPU multiplies it in one bfloat16 pass."""
        tflops = self.fp8_tflops if dtype.startswith("float8") else self.bf16_tflops
        return Ceilings(tflops * 1e12, self.memory_gb_per_s * 1e9)


@functools.cache
def tpu_chips() -> dict[str, TpuChip]:
    table = tomllib.loads(Path(__file__).with_name("hardware.toml").read_text(encoding="utf-8"))
    return {name: TpuChip(name, **row) for name, row in table.items()}
