"""The shape of one launch of a kernel, and the choice of a sample of its workgroups."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.worker.flydsl.ir import Module, Operation, Unsupported

Extent = tuple[int, int, int]

# The fractional parts of its multiples are spread evenly, in a way that no stride can match.
GOLDEN_RATIO = (5**0.5 - 1) / 2

_MOST_THREADS, _MOST_LDS_BYTES = 1024, 2**20
_SMALLEST_SAMPLE = 8


class BadLaunch(Exception):
    """The runtime would refuse the launch."""


@dataclass(frozen=True)
class Launch:
    """A call of a kernel on a `grid` of workgroups, each of which has a `block` of threads."""

    kernel_name: str
    grid: Extent
    block: Extent
    lds_bytes: int = 0
    lds_starts: dict[str, int] = field(default_factory=dict)  # The offset of each of the kernel's arrays in LDS.
    arguments: list[Any] = field(default_factory=list)

    @property
    def workgroups(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        """The threads in one workgroup."""
        return math.prod(self.block)

    @property
    def waves(self) -> int:
        """The waves in one workgroup."""
        return -(-self.threads // WAVE_LANES)

    def sample(self, lanes: int | None, seed: int) -> np.ndarray:
        """The flat indices of workgroups with about so many `lanes` together, or of all if that is None.

        The first and the last are always among them.
        """
        count = self.workgroups
        wanted = count if lanes is None else max(lanes // WAVE_LANES // self.waves, _SMALLEST_SAMPLE)
        if count <= wanted:
            return np.arange(count)
        fractions = (seed * 2**0.5 + np.arange(1, wanted - 1) * GOLDEN_RATIO) % 1
        return np.unique([0, count - 1, *(fractions * count).astype(np.int64)])


def read_launch(module: Module, op: Operation, operands: list[Any]) -> Launch:
    """Read a `gpu.launch_func` with its operands' values. Raises `BadLaunch` or `Unsupported`."""
    # Its operands come in groups: dependencies, three sizes each for the grid, the block and the cluster, the bytes of
    # dynamic LDS, and the kernel's arguments.
    groups, start = [], 0
    for size in op.integers("operandSegmentSizes"):
        groups.append(operands[start : start + size])
        start += size
    if any(groups[7:10]):
        raise Unsupported("a launch in clusters")
    grid, block = _extent(groups[1:4]), _extent(groups[4:7])
    dynamic_lds_bytes = sum(value.item(0) for value in groups[10])
    arguments = [_uniform(value) for value in groups[11]]

    kernel_name = op.word("kernel")
    lds_starts, static_lds_bytes = module.lds_layout(kernel_name)
    lds_bytes = static_lds_bytes + dynamic_lds_bytes
    if min(*grid, *block) < 1 or math.prod(block) > _MOST_THREADS or not 0 <= lds_bytes <= _MOST_LDS_BYTES:
        raise BadLaunch(f"it launches a grid of {grid} with blocks of {block} and {lds_bytes} bytes of LDS")
    return Launch(kernel_name, grid, block, lds_bytes, lds_starts, arguments)


def _extent(groups: list[list[np.ndarray]]) -> Extent:
    x, y, z = (value.item(0) for (value,) in groups)
    return x, y, z


def _uniform(value: Any) -> Any:
    """A value or struct of the host's, with the single row that makes it the same in all of a kernel's lanes."""
    return tuple(map(_uniform, value)) if isinstance(value, tuple) else value[:1]
