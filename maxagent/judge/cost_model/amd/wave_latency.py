"""How long one wave takes when it has its SIMD to itself, from a simulation of its instructions and waits."""

import math
from dataclasses import dataclass

from maxagent.judge.cost_model.amd.isa import ISSUE_CYCLES, Instruction, Region

_LDS_LATENCY_CYCLES, _SCALAR_LATENCY_CYCLES = 100, 200
_SIMULATED_TRIPS = 3  # A loop's further iterations are taken to be like the last of these.
_LONGEST_QUEUE = 64  # No wait can leave more accesses than this under way.


@dataclass(frozen=True)
class AccessCycles:
    """The cycles that accesses take. Each queues with those of its workgroup's other waves, which is included."""

    memory_latency: float
    per_memory_access: float
    per_lds_access: float


def wave_cycles(code: Region, runs: dict[Region, float], access_cycles: AccessCycles) -> float:
    """The cycles from a wave's start until its last instruction and its last access to global memory are done."""
    wave = _Wave(runs, access_cycles)
    wave.repeat(code, runs[code])
    return wave.end


class _Queue:
    """The times at which the accesses on one counter are done. They finish in order."""

    def __init__(self) -> None:
        self.done_times = [0.0]

    def add(self, ready_time: float, cycles: float) -> None:
        self.done_times.append(max(ready_time, self.done_times[-1]) + cycles)

    def end_of_wait(self, now: float, most_left: int | None) -> float:
        """When no more than `most_left` accesses are under way."""
        if most_left is None or most_left >= len(self.done_times):
            return now
        return max(now, self.done_times[-1 - most_left])

    def delay(self, cycles: float) -> None:
        self.done_times = [done + cycles for done in self.done_times[-_LONGEST_QUEUE:]]


class _Wave:
    """The state of the simulated wave. Times are in cycles from its start."""

    def __init__(self, runs: dict[Region, float], access_cycles: AccessCycles) -> None:
        self._runs, self._access_cycles = runs, access_cycles
        self._now = self._mfma_done = 0.0
        self._memory, self._lds = _Queue(), _Queue()

    @property
    def end(self) -> float:
        return max(self._now, self._mfma_done, self._memory.done_times[-1])

    def repeat(self, region: Region, trips: float) -> None:
        """Run a region so many times in a row. The number need not be whole."""
        simulated_trips, last_trip_cycles = min(math.ceil(trips), _SIMULATED_TRIPS), 0.0
        for _ in range(simulated_trips):
            start = self._now
            for item in region.items:
                if isinstance(item, Region):
                    self.repeat(item, self._runs[item] / max(self._runs[region], 1e-3))
                else:
                    self._issue(item)
            last_trip_cycles = self._now - start
        self._skip((trips - simulated_trips) * last_trip_cycles)

    def _skip(self, cycles: float) -> None:
        self._now += cycles
        self._mfma_done += cycles
        self._memory.delay(cycles)
        self._lds.delay(cycles)

    def _issue(self, instruction: Instruction) -> None:
        costs = self._access_cycles
        match instruction.unit:
            case "mfma":  # The wave goes on while the matrix core works.
                self._now = max(self._now, self._mfma_done)
                self._mfma_done = self._now + instruction.cycles
                self._now += ISSUE_CYCLES
                return
            case "wait":
                self._now = self._memory.end_of_wait(self._now, instruction.loads_left)
                self._now = self._lds.end_of_wait(self._now, instruction.lds_left)
            case "load":
                self._memory.add(self._now + costs.memory_latency, costs.per_memory_access)
            case "store":
                self._memory.add(self._now, costs.per_memory_access)
            case "lds":
                self._lds.add(self._now + _LDS_LATENCY_CYCLES, costs.per_lds_access)
            case "scalar load":  # It shares its counter with LDS.
                self._lds.add(self._now + _SCALAR_LATENCY_CYCLES, 0)
        self._now += instruction.cycles
