"""The table of chips: `hardware.toml`, and the user's own rows in the file that `MAXAGENT_HARDWARE` names."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from maxagent.errors import InputError
from maxagent.source_files import read_source

HARDWARE_VARIABLE = "MAXAGENT_HARDWARE"

_Figure = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
_NOT_INHERITED = ("pci_device", "aliases")  # They say which chip a row is, and not what it is like.


@dataclass(frozen=True)
class Ceilings:
    """The two lines of a roofline."""

    flops_per_second: float
    bytes_per_second: float

    def seconds(self, flops: float, moved_bytes: float) -> float:
        """Return the least time in which that much work can be done."""
        return max(flops / self.flops_per_second, moved_bytes / self.bytes_per_second)

    def is_compute_bound(self, flops: float, moved_bytes: float) -> bool:
        return flops / self.flops_per_second >= moved_bytes / self.bytes_per_second


class _ChipRow(BaseModel):
    """The fields that every row of the table has."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    device_kind: str
    aliases: _Names = ()
    accelerator_type: str | None = None  # Ray's name for it.
    tflops: dict[Literal["bfloat16", "float16", "float32", "float8", "float4", "int8", "int4"], _Figure]
    memory_gb_per_s: _Figure
    memory_gib: _Figure | None = None
    source: str
    devices: PositiveInt = 1

    @field_validator("tflops")
    @classmethod
    def _has_bfloat16(cls, tflops: dict[str, float]) -> dict[str, float]:
        if "bfloat16" not in tflops:
            raise ValueError("needs a figure for bfloat16")
        return tflops

    def ceilings(self, dtype: str) -> Ceilings:
        """Return the peaks of all its devices. A dtype with no figure gets bfloat16's, as float32 does on a TPU."""
        family = dtype.removeprefix("u").split("_")[0]  # `uint8` counts as `int8`, and `float8_e4m3fn` as `float8`.
        peaks = {str(name): figure for name, figure in self.tflops.items()}
        peak = peaks.get(family, peaks["bfloat16"])
        return Ceilings(self.devices * peak * 1e12, self.devices * self.memory_gb_per_s * 1e9)


class TpuUnits(BaseModel):
    """What one core issues in a cycle, counted in registers of 8 × 128 words. The defaults are a v5's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    matrix_side: PositiveInt = 128
    vector: _Figure = 4
    transcendental: _Figure = 1
    cross_lane: _Figure = 3
    loads: _Figure = 3
    stores: _Figure = 1
    scalar: _Figure = 2
    computes_in_bfloat16: bool = False  # Or its vector units widen every operand to 32 bits.


class TpuChip(_ChipRow):
    """A TPU, or with several `devices` a slice of them."""

    backend: Literal["tpu"]
    pci_device: _Names = ()
    topology: str
    cores: PositiveInt = 1
    clock_ghz: _Figure
    vmem_mib: PositiveInt
    scoped_vmem_mib: PositiveInt
    units: TpuUnits = TpuUnits()
    link_gb_per_s: _Figure | None = None  # What one device of a slice can send to the others.


class GpuChip(_ChipRow):
    """An NVIDIA GPU."""

    backend: Literal["gpu"]
    devices: Literal[1] = 1


class AmdChip(_ChipRow):
    """An AMD GPU."""

    backend: Literal["amd"]
    devices: Literal[1] = 1
    pci_device: _Names = ()
    architecture: Literal["gfx942", "gfx950"]
    compute_units: PositiveInt
    clock_ghz: _Figure
    lds_kib: PositiveInt


Chip = Annotated[TpuChip | GpuChip | AmdChip, Field(discriminator="backend")]


class _BadInheritance(Exception):
    """A row's `like` names no row, or leads back to the row itself."""


def _merged(old: Any, new: Any) -> Any:
    """Return `old` with the fields that `new` gives. Nested tables are merged too."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _resolved(name: str, rows: dict[str, Any], heirs: tuple[str, ...] = ()) -> Any:
    """Return a row with the fields of the one that it is `like`. `heirs` are the rows that led to this one."""
    row = rows[name]
    if not isinstance(row, dict) or "like" not in row:
        return row
    parent = str(row["like"])
    if parent not in rows:
        raise _BadInheritance(f"{name}.like: {parent!r} is no row")
    if parent in (name, *heirs):
        raise _BadInheritance(f"{name}.like: {parent!r} is in a circle")
    merged = _merged(_resolved(parent, rows, (name, *heirs)), row)
    dropped = {"like", *(key for key in _NOT_INHERITED if key not in row)}
    return {key: value for key, value in merged.items() if key not in dropped}


def chips() -> dict[str, Chip]:
    """Return all chips by name. A user's row with a built-in's name changes only the fields that it gives."""
    rows = tomllib.loads(Path(__file__).with_name("hardware.toml").read_text(encoding="utf-8"))
    path = os.environ.get(HARDWARE_VARIABLE)
    try:
        users_rows = tomllib.loads(read_source(Path(path), "hardware")) if path else {}
        for name, row in users_rows.items():
            rows[name] = _merged(rows.get(name), row)
        return TypeAdapter(dict[str, Chip]).validate_python({name: _resolved(name, rows) for name in rows})
    except (tomllib.TOMLDecodeError, _BadInheritance) as error:
        problem = str(error)
    except ValidationError as error:
        first = error.errors()[0]
        # The second part of the location is the back end, by which pydantic chose the row's class.
        location = (*first["loc"][:1], *first["loc"][2:])
        problem = f"{'.'.join(map(str, location))}: {first['msg']}"
    raise InputError(f"Cannot use the hardware file {path} ({problem}). Fix it, or unset {HARDWARE_VARIABLE}.")
