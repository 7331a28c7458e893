"""Waves that run in lockstep: who they are, which of their lanes are active, and their way to memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.worker.flydsl.interpreter.access import Access, AccessKind
from maxagent.judge.worker.flydsl.interpreter.global_memory import GlobalMemory
from maxagent.judge.worker.flydsl.interpreter.in_flight import MOST_WAVES, InFlight
from maxagent.judge.worker.flydsl.interpreter.launch import Launch
from maxagent.judge.worker.flydsl.interpreter.lds import Lds
from maxagent.judge.worker.flydsl.interpreter.tally import Tally
from maxagent.judge.worker.flydsl.ir import LDS, PRIVATE, Operation, Unsupported

# A handler carries out an operation. It is given the waves, the operation and the values of its operands, and returns
# a value, a list of them, or None.
Handler = Callable[..., Any]


@dataclass(frozen=True)
class Batch:
    """Workgroups of one launch that run together, and what they share."""

    architecture: str
    launch: Launch
    workgroups: range  # Their numbers, which count the launch's workgroups in the order in which they run.
    grid_indices: np.ndarray  # Their indices in the flattened grid.
    epochs: np.ndarray  # How many barriers each has passed.
    memory: GlobalMemory
    lds: Lds
    tally: Tally | None  # Only a survey has one.
    in_flight: InFlight | None  # Only a kernel that manages its own waits has one.


class Waves:
    """The waves with these `numbers` in each workgroup of a batch. Each array has an entry for each of their lanes."""

    def __init__(self, batch: Batch, numbers: range) -> None:
        self.batch = batch
        threads = np.arange(numbers.start * WAVE_LANES, numbers.stop * WAVE_LANES)
        self.lane_count = len(batch.workgroups) * len(threads)
        self.thread_ids = np.tile(threads, len(batch.workgroups))  # They count within a workgroup.
        self.lane_ids = self.thread_ids % WAVE_LANES  # They count within a wave.
        self.batch_positions = np.repeat(np.arange(len(batch.workgroups)), len(threads))  # Those of their workgroups.
        self.mask = self.thread_ids < batch.launch.threads  # Whether each lane is active.
        self.weights = np.ones(self.lane_count)  # How many runs each lane stands for, where a survey skips iterations.
        self._workgroups = self.batch_positions + batch.workgroups.start
        self._wave_ids = (self.thread_ids // WAVE_LANES).astype(np.uint8)

    def per_lane(self, value: np.ndarray) -> np.ndarray:
        """The value with a row for every lane, even if it is uniform."""
        return value if len(value) == self.lane_count else np.broadcast_to(value, (self.lane_count, value.shape[1]))

    def bytes_per_lane(self, value: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.per_lane(value)).view(np.uint8)

    def rows_of_lanes(self, lane_ids: np.ndarray) -> np.ndarray:
        """For each lane, the row of the lane with that id in its own wave."""
        return np.arange(self.lane_count) - self.lane_ids + lane_ids % WAVE_LANES

    def from_lanes(self, value: np.ndarray, source_lanes: np.ndarray) -> np.ndarray:
        """Each lane's `value` from a lane of its own wave. An inactive source gives zero, as in `ds_bpermute`."""
        rows = self.rows_of_lanes(source_lanes)
        moved = self.per_lane(value)[rows]
        moved[~self.mask[rows]] = 0
        return moved

    def from_first_active_lane(self, value: np.ndarray) -> np.ndarray:
        if len(value) == 1:
            return value
        first_active = self.mask.reshape(-1, WAVE_LANES).argmax(axis=1)
        return self.from_lanes(value, np.repeat(first_active, WAVE_LANES))

    def active_waves(self) -> np.ndarray:
        """Whether each wave has an active lane, with a row for each workgroup."""
        return np.asarray(self.mask.reshape(len(self.batch.workgroups), -1, WAVE_LANES).any(axis=2))

    def executing(self) -> np.ndarray:
        """The waves that have an active lane, as a mask over the slots of the batch's `InFlight`."""
        executing = np.zeros(len(self.batch.workgroups) * MOST_WAVES, bool)
        slots = self.batch_positions[::WAVE_LANES] * MOST_WAVES + self._wave_ids[::WAVE_LANES]
        executing[slots] = self.active_waves().reshape(-1)
        return executing

    def wave_runs(self) -> float:
        """How many times a wave executes the present operation, over the whole batch."""
        return float(self._runs_by_wave().sum())

    def count_operations(self, count: int) -> None:
        """In a survey, note that the active waves execute so many operations."""
        if tally := self.batch.tally:
            tally.count_operations(self.batch.workgroups, count * self._runs_by_wave().sum(axis=1))

    def _runs_by_wave(self) -> np.ndarray:
        return (self.weights * self.mask).reshape(len(self.batch.workgroups), -1, WAVE_LANES).max(axis=2)

    def load(self, op: Operation, space: int, addresses: np.ndarray, size: int, in_range: Any = True) -> np.ndarray:
        """Each lane's `size` bytes from its address. A lane that is inactive or not `in_range` gets zeros."""
        active, access = self._issue("load", op, space, addresses, size, in_range)
        rows = self._memory(space).load(access)
        if len(rows) == self.lane_count:
            return rows
        loaded = np.zeros((self.lane_count, size), np.uint8)
        loaded[active] = rows
        return loaded

    def store(self, op: Operation, space: int, addresses: np.ndarray, rows: np.ndarray, in_range: Any = True) -> None:
        """Write each lane's row of bytes to its address, if the lane is active and `in_range`."""
        active, access = self._issue("store", op, space, addresses, rows.shape[1], in_range)
        self._memory(space).store(access, rows[active])

    def update_atomically(
        self,
        op: Operation,
        space: int,
        addresses: np.ndarray,
        combine: Callable[..., np.ndarray],
        *operands: np.ndarray,
        in_range: Any = True,
    ) -> np.ndarray:
        """Replace what is at each lane's address with `combine(old, *operands)`, and return the old values."""
        dtype, operands = operands[0].dtype, tuple(map(self.per_lane, operands))
        active, access = self._issue("atomic", op, space, addresses, dtype.itemsize * operands[0].shape[1], in_range)
        memory = self._memory(space)
        # Lanes that share a location take turns. In LDS, the same address is another location in each workgroup.
        locations = access.addresses + (access.workgroups << 32) if space == LDS else access.addresses
        turns = _earlier_occurrences(locations)
        old = np.zeros(operands[0].shape, dtype)
        for turn in range(turns.max(initial=-1) + 1):
            lanes, part = np.flatnonzero(active)[turns == turn], access.only(turns == turn)
            old[lanes] = memory.load(part, is_atomic=True).view(dtype)
            new = combine(old[lanes], *(operand[lanes] for operand in operands)).astype(dtype)
            memory.store(part, new.view(np.uint8), is_atomic=True)
        return old

    def _memory(self, space: int) -> GlobalMemory | Lds:
        if space == PRIVATE:
            raise Unsupported("registers that are indexed by a value, and so live in private memory")
        return self.batch.lds if space == LDS else self.batch.memory

    def _issue(
        self, kind: AccessKind, op: Operation, space: int, addresses: np.ndarray, size: int, in_range: Any
    ) -> tuple[np.ndarray, Access]:
        """Count and follow an access, and return the mask of the lanes that make it, with their access."""
        active, addresses = self.mask & in_range, self.per_lane(addresses)
        epochs = self.batch.epochs[self.batch_positions]
        access = Access(addresses[:, 0], size, self._workgroups, self._wave_ids, epochs, op)
        if not active.all():
            access = access.only(active)

        if tally := self.batch.tally:
            tally.count_access(kind, space, access, np.flatnonzero(active), self.weights[active], self.wave_runs())
        if in_flight := self.batch.in_flight:
            if space == LDS:
                in_flight.lds_access(self.executing(), access, is_write=kind != "load")
            else:
                in_flight.global_access(self.executing(), op, addresses.reshape(-1, WAVE_LANES), size)
        return active, access


def _earlier_occurrences(keys: np.ndarray) -> np.ndarray:
    """For each key, how many times it comes earlier in the array."""
    order = np.argsort(keys, kind="stable")
    sorted_keys, occurrences = keys[order], np.empty(len(keys), int)
    occurrences[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return occurrences
