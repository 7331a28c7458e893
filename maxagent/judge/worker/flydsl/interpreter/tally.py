"""Counting what a sample of a launch's workgroups does, for the time estimate and for comparing shapes."""

from collections import Counter, defaultdict
from typing import Literal

import numpy as np

from maxagent.judge.cost_model.amd import memory_access
from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.cost_model.amd.launch import LaunchSummary, WaveCounts
from maxagent.judge.worker.flydsl.interpreter.access import Access, AccessKind, is_direct_copy
from maxagent.judge.worker.flydsl.interpreter.global_memory import GlobalMemory
from maxagent.judge.worker.flydsl.interpreter.launch import Launch
from maxagent.judge.worker.flydsl.ir import LDS, Operation

Direction = Literal["read", "written"]


class Tally:
    """The running totals over the `sampled` workgroups of one launch. Buffers go by their numbers."""

    def __init__(
        self, launch: Launch, sampled: int, skips_iterations: bool, memory: GlobalMemory, architecture: str
    ) -> None:
        self.launch, self.sampled = launch, sampled
        self.skips_iterations = skips_iterations  # A few iterations of each long loop stand for all.
        self._memory, self._architecture = memory, architecture
        self.counts = WaveCounts()
        self.workgroup_operations = np.zeros(sampled)
        self.moved: dict[tuple[Direction, int], float] = defaultdict(float)  # The bytes of each buffer.
        self.most_trips: Counter[Operation] = Counter()  # The most iterations of each loop.
        # The offsets of the bytes that the first workgroup writes to each buffer.
        self.first_workgroup_writes: dict[int, list[np.ndarray]] = defaultdict(list)
        self._access_costs: dict[tuple[Operation, int], int] = {}

    def for_whole_launch(self, count: float) -> float:
        """Scale a total of the sample up to all workgroups."""
        return count * self.launch.workgroups / self.sampled

    def summary(self) -> LaunchSummary:
        """What the cost model needs to know of the launch."""
        operations = self.workgroup_operations
        memory_bytes = sum(
            min(self.for_whole_launch(moved), self._memory.buffers[number].size)
            for (_, number), moved in self.moved.items()
        )
        return LaunchSummary(
            workgroups=self.launch.workgroups,
            waves_per_workgroup=self.launch.waves,
            lds_bytes=self.launch.lds_bytes,
            per_wave=self.counts.divided_by(self.sampled).divided_by(self.launch.waves),
            imbalance=float(operations.max() / operations.mean()) if operations.any() else 1.0,
            most_trips=max(self.most_trips.values(), default=1),
            memory_bytes=memory_bytes,
        )

    def count_loop(self, loop: Operation, trips: int) -> None:
        self.most_trips[loop] = max(self.most_trips[loop], trips)

    def count_operations(self, workgroups: range, operations: np.ndarray) -> None:
        """Add the operations that the waves of each of these workgroups execute."""
        self.counts.operations += float(operations.sum())
        self.workgroup_operations[workgroups.start : workgroups.stop] += operations

    def count_access(
        self, kind: AccessKind, space: int, access: Access, lanes: np.ndarray, weights: np.ndarray, wave_runs: float
    ) -> None:
        """Add an access by these `lanes` of a batch, with their `weights`, which waves execute `wave_runs` times."""
        self._count_lane_bytes(kind, space, access.op, wave_runs * access.size)
        if access.is_empty:
            return
        cost = wave_runs * self._cost_of(kind, space, access, lanes)
        if space == LDS:
            self.counts.lds_cycles += cost
        else:
            self.counts.sector_bytes += cost
            self._count_by_buffer(access, weights, is_write=kind != "load")

    def _count_lane_bytes(self, kind: AccessKind, space: int, op: Operation, nbytes: float) -> None:
        if space == LDS:
            if not is_direct_copy(op):  # Such a copy is one instruction, and counts as its load.
                self.counts.lds_access_bytes += nbytes
        elif kind == "load":
            self.counts.global_load_bytes += nbytes
        elif kind == "store":
            self.counts.global_store_bytes += nbytes
        else:
            self.counts.global_atomic_bytes += nbytes

    def _cost_of(self, kind: AccessKind, space: int, access: Access, lanes: np.ndarray) -> int:
        """One wave's LDS cycles or sector bytes. It is priced at the first run, by the worst of three waves."""
        if (access.op, space) not in self._access_costs:
            waves, lanes_in_wave = np.divmod(lanes, WAVE_LANES)
            costs = []
            for wave in {waves[0], waves[len(waves) // 2], waves[-1]}:
                own_lanes, addresses = lanes_in_wave[waves == wave], access.addresses[waves == wave]
                if space == LDS:
                    is_read = kind == "load"
                    cost = memory_access.lds_cycles(
                        own_lanes, addresses, access.size, self._architecture, is_read=is_read
                    )
                else:
                    cost = memory_access.sector_bytes(addresses)
                costs.append(cost)
            self._access_costs[access.op, space] = max(costs)
        return self._access_costs[access.op, space]

    def _count_by_buffer(self, access: Access, weights: np.ndarray, is_write: bool) -> None:
        direction: Direction = "written" if is_write else "read"
        for buffer, lanes, part in self._memory.split_by_buffer(access, is_write=is_write):
            number = self._memory.buffers.index(buffer)
            self.moved[direction, number] += access.size * weights[lanes].sum()
            if is_write:
                self.first_workgroup_writes[number].append(part.only(part.workgroups == 0).byte_addresses())
