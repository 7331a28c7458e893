"""What a sample of a launch's workgroups does, for the time estimate and for comparing shapes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.memory import Access, GlobalMemory, is_copy
from maxagent.judge.worker.flydsl.ir import LDS, Operation

_SECTOR = 64  # The least that a cache moves, in bytes.
_BANKS = {"gfx942": 32, "gfx950": 64}
# A read of 16 bytes from LDS serves its lanes in this order, by fours, and again for the upper half of the wave.
_WIDE_READ_ORDER = {32: (0, 5, 1, 4, 2, 7, 3, 6), 64: (0, 3, 5, 6, 1, 2, 4, 7)}


@dataclass
class Tally:
    """`counts` add up over the sample's waves.

    They are `mfma`, `flops`, `barrier`, `operations`, `lds cycles`, `sector bytes`, and `SPACE VERB`, which is
    bytes per lane. `moved` is the bytes of each buffer, `trips` the most of each loop, and `tile` the first
    workgroup's stores to each buffer.
    """

    architecture: str
    memory: GlobalMemory
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    kernel: str
    lds_bytes: int
    sampled: int
    skips_iterations: bool
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    moved: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))
    trips: Counter[Operation] = field(default_factory=Counter)
    tile: dict[int, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    _costs: dict[tuple[Operation, int], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.operations = np.zeros(self.sampled)  # Of each workgroup.

    @property
    def imbalance(self) -> float:
        """The busiest workgroup's work, against the mean."""
        return float(self.operations.max() / self.operations.mean()) if self.operations.any() else 1.0

    @property
    def workgroups(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def waves(self) -> int:
        """In a workgroup."""
        return -(-self.block[0] * self.block[1] * self.block[2] // 64)

    def total(self, count: float) -> float:
        """From the sample to the whole launch."""
        return count * self.workgroups / self.sampled

    def access(
        self, verb: str, op: Operation, space: int, access: Access, lanes: np.ndarray, weights: np.ndarray, runs: float
    ) -> None:
        is_direct = space == LDS and is_copy(op)  # It is one instruction, and counts as the load.
        if not is_direct:
            self.counts[f"{'lds' if space == LDS else 'global'} {verb}"] += runs * access.size
        if not len(lanes):
            return
        if (op, space) not in self._costs:
            self._costs[op, space] = max(
                self._lds_cycles(verb, lanes[own] % 64, access.addresses[own], access.size)
                if space == LDS
                else _SECTOR * len(np.unique(access.addresses[own] // _SECTOR))
                for own in (lanes // 64 == wave for wave in set(lanes[[0, len(lanes) // 2, -1]] // 64))
            )
        self.counts["lds cycles" if space == LDS else "sector bytes"] += runs * self._costs[op, space]
        for buffer, inside, part in (
            self.memory.parts(access, "reads" if verb == "load" else "writes") if space != LDS else ()
        ):
            number = self.memory.buffers.index(buffer)
            self.moved["read" if verb == "load" else "written", number] += access.size * weights[inside].sum()
            if verb != "load":
                self.tile[number].append(part.addresses[part.workgroups == 0, None] + np.arange(access.size))

    def _lds_cycles(self, verb: str, lanes: np.ndarray, addresses: np.ndarray, size: int) -> int:
        """A group of lanes is served at once, unless they want different words of one bank."""
        banks, words = _BANKS[self.architecture], max(size // 4, 1)
        if verb == "load" and words == 4:
            lanes = lanes // 32 * 32 + 4 * np.argsort(_WIDE_READ_ORDER[banks])[lanes % 32 // 4] + lanes % 4
        elif verb != "load":
            banks = 32
        groups = lanes // max(banks // words, 1)
        wanted = (np.unique(addresses[groups == group, None] // 4 + np.arange(words)) for group in np.unique(groups))
        return sum(int(np.bincount(one % banks).max()) for one in wanted)
