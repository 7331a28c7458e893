"""Slices by name: a row of the hardware table, perhaps with a size, as in tpu-v6e-8."""

import re
from dataclasses import dataclass, replace

from maxagent.errors import InputError
from maxagent.kernels.hardware import TpuChip, chips


@dataclass(frozen=True)
class Slice:
    """So many devices of the row `chip`. A name's size counts `cores`, of which a v5p's device has two."""

    chip: str
    devices: int
    device_bytes: int
    cores: int = 1
    row_devices: int = 1  # Those of the row itself, which may be a slice.

    @property
    def name(self) -> str:
        return self.chip if self.devices == self.row_devices else f"{self.chip}-{self.devices * self.cores}"

    def doubled(self) -> "Slice":
        return replace(self, devices=2 * self.devices)


def find_slice(name: str) -> Slice:
    """The slice of this name. Case, and a leading "tpu", make no difference."""
    rows = chips()
    by_spelling = {_plain(spelling): row for row, chip in rows.items() for spelling in (row, *chip.aliases)}
    stem, size = name, None
    if _plain(name) not in by_spelling and (sized := re.fullmatch(r"(.+)-([1-9][0-9]{0,5})", name.strip())):
        stem, size = sized[1], int(sized[2])
    if (row := by_spelling.get(_plain(stem))) is None:
        raise InputError(f"There is no slice {name!r}. Give one of {', '.join(rows)}, with a size as in tpu-v6e-8.")
    chip = rows[row]
    if chip.memory_gib is None:
        raise InputError(f"The hardware table does not give the memory of {row}. Add memory_gib to its row.")
    cores = chip.cores if isinstance(chip, TpuChip) else 1
    if size and size % cores:
        raise InputError(f"The size of a {row} slice counts cores, {cores} to a device. Give a multiple of {cores}.")
    return Slice(row, size // cores if size else chip.devices, int(chip.memory_gib * 2**30), cores, chip.devices)


def _plain(name: str) -> str:
    return re.sub(r"^tpu-?", "", name.strip().lower()).replace("v5litepod", "v5e")
