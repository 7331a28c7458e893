"""Reading the text of a compiled HLO module: its instructions, their arrays' sizes, and their products' work."""

import math
import re
from dataclasses import dataclass

import numpy as np

FREE_OPCODES = frozenset(
    "parameter constant tuple get-tuple-element bitcast after-all opt-barrier partition-id replica-id".split()
)

_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\](?:\{([\d,]*):?([^}]*)\})?")


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.arguments)

    @property
    def sizes(self) -> list[int]:
        """Of its first array."""
        array = _ARRAY.search(self.shape)
        return _numbers(array[3]) if array else []

    def called(self, role: str) -> list[str]:
        found = re.search(rf"\b{role}=(\{{[^}}]*\}}|%[\w.\-]+)", self.attributes)
        return re.findall(r"%([\w.\-]+)", found[1]) if found else []

    def memory_bytes(self, include_vmem: bool = False) -> int:
        """The size of its arrays in main memory, padded to their tiles. With `include_vmem`, of those in VMEM too."""
        total = 0
        for _, bits, lengths, order, layout in _ARRAY.findall(self.shape):
            sizes = _numbers(lengths)
            tile = re.match(r"T\(([\d,]+)\)", layout)
            for axis, multiple in zip(_numbers(order), reversed(_numbers(tile[1] if tile else "")), strict=False):
                sizes[axis] += -sizes[axis] % multiple
            total += math.prod(sizes) * int(bits or 8) // 8 if include_vmem or "S(" not in layout else 0
        return total


Computation = dict[str, Instruction]  # In order, with the root last.


def parse_module(text: str) -> tuple[dict[str, Computation], str]:
    """Its computations by name, and the entry's name."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            current[match[1]] = Instruction(*(part or "" for part in match.groups()))
    return computations, entry


def _numbers(text: str, separator: str = ",") -> list[int]:
    return [int(part) for part in text.split(separator) if part]


def convolution_flops(instruction: Instruction, computation: Computation) -> int:
    """XLA writes every product for a TPU as a convolution, with batch axes as windows that mostly fall on padding."""
    labels = re.search(r"dim_labels=(\w+)_(\w+)->(\w+)", instruction.attributes)
    if labels is None:
        return 0
    arrays = (*(computation[name] for name in instruction.operands), instruction)
    left, right, out = (dict(zip(names, one.sizes, strict=True)) for names, one in zip(labels.groups(), arrays))  # noqa: B905
    window = re.search(r"window=\{([^}]*)\}", instruction.attributes)
    fields = {name: value.split("x") for name, value in re.findall(r"(\w+)=(\S+)", window[1] if window else "")}
    flops = 2 * out["b"] * out["f"] * right["i"]
    for axis in range(len(out) - 2):
        stride, spread, gap = (
            int(fields[name][axis]) if name in fields else 1 for name in ("stride", "lhs_dilate", "rhs_dilate")
        )
        before = int(fields["pad"][axis].split("_")[0]) if "pad" in fields else 0
        starts, length = np.arange(out[str(axis)]) * stride - before, left[str(axis)]
        taps = (starts + tap * gap for tap in range(right[str(axis)]))
        flops *= sum(int(((at >= 0) & (at < length * spread) & (at % spread == 0)).sum()) for at in taps)
    return flops
