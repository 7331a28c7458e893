"""Reading the assembly that LLVM makes for gfx942 and gfx950: each kernel's resources, instructions and loops."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Unit = Literal["mfma", "vector", "scalar", "scalar load", "lds", "load", "store", "wait", "barrier"]

ISSUE_CYCLES = 4  # A SIMD is 16 lanes wide.
_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|mul_(lo|hi)_[ui]32|mad_[ui]64)")
_BYTES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_MEMORY = re.compile(r"(buffer|global|flat|scratch)_(load|store|atomic)(?:_lds)?_(?:[us]?(byte|short|dword(?:x\d)?))?")


@dataclass(frozen=True)
class Instruction:
    """`cycles` is how long it holds its unit, and `nbytes` what it moves per lane, spills aside.

    A wait goes on once no more than `loads_left` and `lds_left` accesses are under way.
    """

    unit: Unit
    cycles: int = ISSUE_CYCLES
    nbytes: int = 0
    loads_left: int | None = None
    lds_left: int | None = None


@dataclass(frozen=True, eq=False)
class Region:
    """A kernel's whole code, or a loop's body. Both arms of a branch are in it, one after the other."""

    items: tuple["Instruction | Region", ...]

    @property
    def own(self) -> list[Instruction]:
        return [item for item in self.items if isinstance(item, Instruction)]

    def regions(self) -> Iterator["Region"]:
        yield self
        for item in self.items:
            yield from item.regions() if isinstance(item, Region) else ()

    def count(self, unit: Unit) -> int:
        return sum(one.unit == unit for region in self.regions() for one in region.own)


@dataclass(frozen=True)
class Kernel:
    """`vgprs` counts the `agprs` too, as the hardware allots them."""

    code: Region
    vgprs: int
    agprs: int
    sgprs: int
    lds_bytes: int
    spills: int
    most_threads: int


def read_kernels(assembly: str) -> dict[str, Kernel]:
    kernels = {}
    for entry in re.split(r"(?m)^  - (?=\.)", assembly.partition("amdhsa.kernels:")[2])[1:]:
        facts = dict(re.findall(r"(?m)^(?: {4})?\.(\w+): +(\S+)$", entry))
        name = facts["name"].strip("'\"")
        body = re.search(rf'(?ms)^"?{re.escape(name)}"?:(.*?)^(?:\.Lfunc_end|\s*\.section)', assembly)
        kernels[name] = Kernel(
            code=read_code(body[1] if body else ""),
            vgprs=int(facts["vgpr_count"]),
            agprs=int(facts["agpr_count"]),
            sgprs=int(facts["sgpr_count"]),
            lds_bytes=int(facts["group_segment_fixed_size"]),
            spills=int(facts["vgpr_spill_count"]) + int(facts["sgpr_spill_count"]),
            most_threads=int(facts["max_flat_workgroup_size"]),
        )
    return kernels


def read_code(text: str) -> Region:
    """A loop reaches from a label to the last branch back to it. Loops that overlap without nesting are one."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for line in (line.partition(";")[0].strip() for line in text.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(_instruction(line))
            if line.startswith(("s_branch", "s_cbranch")) and line.split()[-1] in labels:
                ends[labels[line.split()[-1]]] = len(instructions)

    def region(start: int, stop: int) -> Region:
        items: list[Instruction | Region] = []
        while start < stop:
            if (end := ends.pop(start, None)) is None:
                items.append(instructions[start])
                start += 1
                continue
            for inner in sorted(ends):
                end = ends.pop(inner) if start < inner < end < ends[inner] else end
            items.append(region(start, end))
            start = end
        return Region(tuple(items))

    return region(0, len(instructions))


def _instruction(line: str) -> Instruction:
    name = line.split()[0]
    if name.startswith("v_mfma"):
        return Instruction("mfma", _mfma_cycles(line))
    if name.startswith("v_"):
        return Instruction("vector", ISSUE_CYCLES * (4 if _QUARTER_RATE.match(name) else 1))
    if name.startswith("ds_"):
        return Instruction("lds")
    if access := _MEMORY.match(name):
        nbytes = 0 if access[1] == "scratch" else _BYTES.get(access[3] or "", 4)
        return Instruction("load" if access[2] == "load" else "store", nbytes=nbytes)
    if name == "s_waitcnt":
        counts = {counter: int(count) for counter, count in re.findall(r"(\w+)\((\d+)\)", line)}
        return Instruction("wait", 0, loads_left=counts.get("vmcnt"), lds_left=counts.get("lgkmcnt"))
    if name == "s_barrier":
        return Instruction("barrier")
    return Instruction("scalar load" if name.startswith(("s_load", "s_buffer_load")) else "scalar")


def _mfma_cycles(line: str) -> int:
    """As many as the tile has rows. Twice that for float32, and for 8-bit floats in an `f8f6f4`."""
    name, formats = line.split()[0], re.findall(r"(?:cbsz|blgp):([2-4])", line)
    is_slow = name.endswith(("_f32", "_f64")) or ("f8f6f4" in name and len(formats) < 2)
    return (32 if "32x32" in name else 16) * (2 if is_slow else 1)
