"""Reading the assembly that LLVM makes for gfx942 and gfx950: each kernel's resources, instructions and loops."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Unit = Literal["mfma", "vector", "scalar", "scalar load", "lds", "load", "store", "wait", "barrier"]

WAVE_LANES = 64
ISSUE_CYCLES = 4  # A SIMD is 16 lanes wide, so it takes this long to issue an instruction for a wave.

_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|mul_(lo|hi)_[ui]32|mad_[ui]64)")
_BYTES_OF_WIDTH = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_MEMORY_ACCESS = re.compile(
    r"(?P<space>buffer|global|flat|scratch)_(?P<action>load|store|atomic)(?:_lds)?_"
    r"(?:[us]?(?P<width>byte|short|dword(?:x\d)?))?"
)


@dataclass(frozen=True)
class Instruction:
    """What the time model needs to know of one instruction."""

    unit: Unit
    cycles: int = ISSUE_CYCLES  # How long it holds its unit.
    nbytes: int = 0  # What each lane moves to or from global memory. It is 0 for a spill.
    # A wait goes on once no more than this many accesses to global memory, and to LDS, are under way.
    loads_left: int | None = None
    lds_left: int | None = None

    @property
    def is_spill(self) -> bool:
        """Whether it saves a register to scratch memory, or restores one."""
        return self.unit in ("load", "store") and not self.nbytes


@dataclass(frozen=True, eq=False)
class Region:
    """A kernel's whole code, or a loop's body. Both arms of a branch are in it, one after the other."""

    items: tuple["Instruction | Region", ...]

    @property
    def own_instructions(self) -> list[Instruction]:
        """Its instructions outside its inner loops."""
        return [item for item in self.items if isinstance(item, Instruction)]

    @property
    def loops(self) -> list["Region"]:
        """The loops directly inside it."""
        return [item for item in self.items if isinstance(item, Region)]

    def regions(self) -> Iterator["Region"]:
        """This region, and then every loop in it at any depth."""
        yield self
        for loop in self.loops:
            yield from loop.regions()

    def count(self, unit: Unit) -> int:
        """How many instructions for this unit are written in it, with those in its loops."""
        return sum(instruction.unit == unit for region in self.regions() for instruction in region.own_instructions)


@dataclass(frozen=True)
class AssembledKernel:
    """A kernel's code, and the registers and LDS that it needs."""

    code: Region
    vgprs: int  # It counts the `agprs` too, as the hardware allots them.
    agprs: int
    sgprs: int
    lds_bytes: int
    spills: int
    most_threads: int


def read_kernels(assembly: str) -> dict[str, AssembledKernel]:
    """The kernels in a module's assembly, by name. Their resources are in a YAML list at its end."""
    kernels = {}
    metadata = assembly.partition("amdhsa.kernels:")[2]
    for entry in re.split(r"(?m)^  - (?=\.)", metadata)[1:]:
        fields = dict(re.findall(r"(?m)^(?: {4})?\.(\w+): +(\S+)$", entry))
        name = fields["name"].strip("'\"")
        body = re.search(rf'(?ms)^"?{re.escape(name)}"?:(.*?)^(?:\.Lfunc_end|\s*\.section)', assembly)
        kernels[name] = AssembledKernel(
            code=read_code(body[1] if body else ""),
            vgprs=int(fields["vgpr_count"]),
            agprs=int(fields["agpr_count"]),
            sgprs=int(fields["sgpr_count"]),
            lds_bytes=int(fields["group_segment_fixed_size"]),
            spills=int(fields["vgpr_spill_count"]) + int(fields["sgpr_spill_count"]),
            most_threads=int(fields["max_flat_workgroup_size"]),
        )
    return kernels


def read_code(text: str) -> Region:
    """Read one kernel's instructions. A loop reaches from a label to the last branch back to it."""
    instructions: list[Instruction] = []
    label_positions: dict[str, int] = {}
    loop_ends: dict[int, int] = {}  # The keys are the loops' starts.
    for commented_line in text.splitlines():
        line = commented_line.partition(";")[0].strip()
        if line.endswith(":"):
            label_positions[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(_read_instruction(line))
            target = line.split()[-1]
            if line.startswith(("s_branch", "s_cbranch")) and target in label_positions:
                loop_ends[label_positions[target]] = len(instructions)
    return _nest(instructions, 0, len(instructions), loop_ends)


def _nest(instructions: list[Instruction], start: int, stop: int, loop_ends: dict[int, int]) -> Region:
    """The region from `start` up to `stop`. The loops that it takes in are removed from `loop_ends`."""
    items: list[Instruction | Region] = []
    position = start
    while position < stop:
        if position not in loop_ends:
            items.append(instructions[position])
            position += 1
            continue
        end = loop_ends.pop(position)
        for other_start in sorted(loop_ends):
            if position < other_start < end < loop_ends[other_start]:
                end = loop_ends.pop(other_start)  # Loops that overlap without nesting count as one.
        items.append(_nest(instructions, position, end, loop_ends))
        position = end
    return Region(tuple(items))


def _read_instruction(line: str) -> Instruction:
    name = line.split()[0]
    if name.startswith("v_mfma"):
        return Instruction("mfma", _mfma_cycles(line))
    if name.startswith("v_"):
        return Instruction("vector", 4 * ISSUE_CYCLES if _QUARTER_RATE.match(name) else ISSUE_CYCLES)
    if name.startswith("ds_"):
        return Instruction("lds")
    if access := _MEMORY_ACCESS.match(name):
        nbytes = 0 if access["space"] == "scratch" else _BYTES_OF_WIDTH.get(access["width"] or "", 4)
        return Instruction("load" if access["action"] == "load" else "store", nbytes=nbytes)
    if name == "s_waitcnt":
        counts = {counter: int(count) for counter, count in re.findall(r"(\w+)\((\d+)\)", line)}
        return Instruction("wait", cycles=0, loads_left=counts.get("vmcnt"), lds_left=counts.get("lgkmcnt"))
    if name == "s_barrier":
        return Instruction("barrier")
    return Instruction("scalar load" if name.startswith(("s_load", "s_buffer_load")) else "scalar")


def _mfma_cycles(line: str) -> int:
    """An MFMA takes as many cycles as its tile has rows. It takes twice that for wide floats or 8-bit `f8f6f4`."""
    name = line.split()[0]
    narrow_operands = len(re.findall(r"(?:cbsz|blgp):[2-4]", line))  # These formats have 6 or 4 bits.
    is_half_rate = name.endswith(("_f32", "_f64")) or ("f8f6f4" in name and narrow_operands < 2)
    rows = 32 if "32x32" in name else 16
    return 2 * rows if is_half_rate else rows
