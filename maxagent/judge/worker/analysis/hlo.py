"""Reading the text of a compiled HLO module: its instructions, their arrays' sizes, and their products' work."""

import math
import re
from dataclasses import dataclass

import numpy as np

# The opcodes that neither compute nor move anything.
FREE_OPCODES = frozenset(
    "parameter constant tuple get-tuple-element bitcast after-all opt-barrier partition-id replica-id".split()
)

_NAME = re.compile(r"%([\w.\-]+)")
# As in `ENTRY %main (a: f32[8]) -> f32[8] {`.
_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.\-]+) \(.*\{$")
# As in `  ROOT %sum.1 = f32[8] add(%a, %b), metadata={...}`.
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>[\w.\-]+) = (?P<shape>.*?) (?P<opcode>[a-z][a-z0-9\-]*)"
    r"\((?P<arguments>.*?)\)(?:, (?P<attributes>.*))?$"
)
# As in `bf16[64,256]{1,0:T(8,128)S(1)}`, where `T` gives the tile, and `S` a memory other than the main one.
_ARRAY = re.compile(r"[a-z]+(?P<bits>\d*)\w*\[(?P<sizes>[\d,]*)\](?:\{(?P<order>[\d,]*):?(?P<layout>[^}]*)\})?")


@dataclass(frozen=True)
class Instruction:
    """One line of an HLO computation, cut into pieces of text."""

    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        """The names of the instructions whose results it takes."""
        return _NAME.findall(self.arguments)

    @property
    def sizes(self) -> list[int]:
        """The shape of the first array that it returns."""
        array = _ARRAY.search(self.shape)
        return _numbers(array["sizes"]) if array else []

    def called(self, role: str) -> list[str]:
        """Return the names of the computations in the attribute `role`, such as `body` or `calls`."""
        attribute = re.search(rf"\b{role}=(\{{[^}}]*\}}|%[\w.\-]+)", self.attributes)
        return _NAME.findall(attribute[1]) if attribute else []

    def memory_bytes(self, include_vmem: bool = False) -> int:
        """Return the size of its results that lie in main memory, padded to their tiles."""
        total = 0
        for array in _ARRAY.finditer(self.shape):
            is_in_vmem = "S(" in (array["layout"] or "")
            if include_vmem or not is_in_vmem:
                total += _padded_bytes(array)
        return total


Computation = dict[str, Instruction]  # Its instructions by name, in order, with the root last.


def parse_module(text: str) -> tuple[dict[str, Computation], str]:
    """Return a module's computations by name, and the name of the entry computation."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header["name"]] = {}
            if header["entry"]:
                entry = header["name"]
        elif instruction := _INSTRUCTION.match(line):
            current[instruction["name"]] = Instruction(**instruction.groupdict(default=""))
    return computations, entry


def _numbers(text: str | None) -> list[int]:
    return [int(part) for part in (text or "").split(",") if part]


def _padded_bytes(array: re.Match[str]) -> int:
    sizes = _numbers(array["sizes"])
    if tile := re.match(r"T\(([\d,]+)\)", array["layout"] or ""):
        # The order lists the axes from minor to major, and the tile lists its sizes the other way round.
        for axis, multiple in zip(_numbers(array["order"]), reversed(_numbers(tile[1])), strict=False):
            sizes[axis] += -sizes[axis] % multiple
    bits = int(array["bits"] or 8)  # `pred` names no width.
    return math.prod(sizes) * bits // 8


def convolution_flops(instruction: Instruction, computation: Computation) -> int:
    """Count a convolution's operations, leaving out those on padding.

    XLA writes every product for a TPU as a convolution, with batch axes as windows that mostly fall on padding.
    """
    labels = re.search(r"dim_labels=(\w+)_(\w+)->(\w+)", instruction.attributes)
    if labels is None:
        return 0
    arrays = [*(computation[name] for name in instruction.operands), instruction]
    # Each maps an axis's label to its length: `b` is the batch, `f` and `i` are features, and digits are spatial.
    image, kernel, output = (
        dict(zip(axis_labels, array.sizes, strict=True))
        for axis_labels, array in zip(labels.groups(), arrays, strict=False)
    )
    flops = 2 * output["b"] * output["f"] * kernel["i"]
    for axis in range(len(output) - 2):
        label = str(axis)
        flops *= _Window.of(instruction, axis).taps_on_data(image[label], kernel[label], output[label])
    return flops


@dataclass(frozen=True)
class _Window:
    """How a convolution's window moves along one spatial axis."""

    stride: int
    image_dilation: int
    kernel_dilation: int
    padding_before: int

    @classmethod
    def of(cls, convolution: Instruction, axis: int) -> "_Window":
        """Read it from an attribute such as `window={size=3x3 stride=2x1 pad=1_1x0_0}`."""
        attribute = re.search(r"window=\{([^}]*)\}", convolution.attributes)
        fields = dict(re.findall(r"(\w+)=(\S+)", attribute[1])) if attribute else {}

        def along_axis(name: str, default: str) -> str:
            return fields[name].split("x")[axis] if name in fields else default

        return cls(
            stride=int(along_axis("stride", "1")),
            image_dilation=int(along_axis("lhs_dilate", "1")),
            kernel_dilation=int(along_axis("rhs_dilate", "1")),
            padding_before=int(along_axis("pad", "0_0").split("_")[0]),
        )

    def taps_on_data(self, image_length: int, kernel_length: int, output_length: int) -> int:
        """Count the taps, over all positions of the window, that fall on the image and not on padding or a hole."""
        starts = np.arange(output_length) * self.stride - self.padding_before
        count = 0
        for tap in range(kernel_length):
            positions = starts + tap * self.kernel_dilation
            is_inside = (positions >= 0) & (positions < image_length * self.image_dilation)
            count += int((is_inside & (positions % self.image_dilation == 0)).sum())
        return count
