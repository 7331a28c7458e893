"""Waves that run in lockstep: who they are, which lanes are active, and their way to memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxagent.judge.cost_model.amd.tally import Tally
from maxagent.judge.worker.flydsl.interpreter.findings import Findings
from maxagent.judge.worker.flydsl.interpreter.in_flight import MOST_WAVES, InFlight
from maxagent.judge.worker.flydsl.interpreter.memory import Access, GlobalMemory, Lds
from maxagent.judge.worker.flydsl.ir import LDS, PRIVATE, Operation, Unsupported

LANES = 64

# It is given the waves, the operation and its operands' values, and returns a value, a list of them, or None.
Handler = Callable[..., Any]
Extent = tuple[int, int, int]


@dataclass(frozen=True)
class Batch:
    """Workgroups of one launch that run together. `places` are in the flattened grid, and `first` numbers the first."""

    architecture: str
    grid: Extent
    block: Extent
    places: np.ndarray
    first: int
    memory: GlobalMemory
    lds: Lds
    lds_starts: dict[str, int]
    findings: Findings
    tally: Tally | None
    epochs: np.ndarray
    in_flight: InFlight | None


class Waves:
    """The waves with these `numbers` in each workgroup of a batch. A lane's `weight` is the runs that it stands for."""

    def __init__(self, batch: Batch, numbers: range) -> None:
        self.batch = batch
        threads = np.arange(numbers.start * LANES, numbers.stop * LANES)
        self.threads = np.tile(threads, len(batch.places))
        self.members = np.repeat(np.arange(len(batch.places)), len(threads))
        self.count = len(self.threads)
        self.lanes = np.arange(self.count) % LANES
        self.mask, self.weights = self.threads < np.prod(batch.block), np.ones(self.count)
        self._identity = self.members + batch.first, (self.threads // LANES).astype(np.uint8)

    def each(self, value: np.ndarray) -> np.ndarray:
        """With a row for every lane."""
        return value if len(value) == self.count else np.broadcast_to(value, (self.count, value.shape[1]))

    def raw(self, value: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.each(value)).view(np.uint8)

    def from_lanes(self, value: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Each lane's `value` from a lane of its own wave. An inactive one gives zero, as in `ds_bpermute`."""
        places = np.arange(self.count) - self.lanes + sources % LANES
        moved = self.each(value)[places]
        moved[~self.mask[places]] = 0
        return moved

    def first_active(self, value: np.ndarray) -> np.ndarray:
        if len(value) == 1:
            return value
        return self.from_lanes(value, np.repeat(self.mask.reshape(-1, LANES).argmax(axis=1), LANES))

    def load(self, op: Operation, space: int, addresses: np.ndarray, size: int, kept: Any = True) -> np.ndarray:
        """Bytes by lane. Those of a lane that is not `kept` are zero."""
        active, access = self.access(op, addresses, size, kept)
        self._issue("load", space, addresses, active, access)
        rows = self.memory(space).load(access)
        if len(rows) == self.count:
            return rows
        loaded = np.zeros((self.count, size), np.uint8)
        loaded[active] = rows
        return loaded

    def store(self, op: Operation, space: int, addresses: np.ndarray, rows: np.ndarray, kept: Any = True) -> None:
        active, access = self.access(op, addresses, rows.shape[1], kept)
        self._issue("store", space, addresses, active, access)
        self.memory(space).store(access, rows[active])

    def update(
        self, op: Operation, space: int, addresses: np.ndarray, combine: Handler, *values: np.ndarray, kept: Any = True
    ) -> np.ndarray:
        """An atomic, which returns what was there. Lanes that share an address take turns."""
        kind, values = values[0].dtype, tuple(map(self.each, values))
        active, access = self.access(op, addresses, kind.itemsize * values[0].shape[1], kept)
        self._issue("atomic", space, addresses, active, access)
        keys = access.addresses + (access.workgroups << 32 if space == LDS else 0)
        order, turns = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
        turns[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
        found = np.zeros(values[0].shape, kind)
        for turn in range(turns.max(initial=-1) + 1):
            lanes, part = np.flatnonzero(active)[turns == turn], access.only(turns == turn)
            found[lanes] = self.memory(space).load(part, is_atomic=True).view(kind)
            result = combine(found[lanes], *(one[lanes] for one in values)).astype(kind)
            self.memory(space).store(part, result.view(np.uint8), is_atomic=True)
        return found

    def memory(self, space: int) -> GlobalMemory | Lds:
        if space == PRIVATE:
            raise Unsupported("registers that are indexed by a value, and so live in private memory")
        return self.batch.lds if space == LDS else self.batch.memory

    def access(self, op: Operation, addresses: np.ndarray, size: int, kept: Any) -> tuple[np.ndarray, Access]:
        active, epochs = self.mask & kept, self.batch.epochs[self.members]
        access = Access(self.each(addresses)[:, 0], size, *self._identity, epochs, op)
        return active, access if active.all() else access.only(active)

    def executing(self) -> np.ndarray:
        """Which waves execute the present operation, by their places in the batch's `InFlight`."""
        executing = np.zeros(len(self.batch.places) * MOST_WAVES, bool)
        places = self.members[::LANES] * MOST_WAVES + self.threads[::LANES] // LANES
        executing[places] = self.mask.reshape(-1, LANES).any(axis=1)
        return executing

    def runs(self) -> float:
        """How many times a wave executes the present operation, over the whole batch."""
        return float((self.weights * self.mask).reshape(-1, LANES).max(axis=1).sum())

    def count_operations(self, count: int) -> None:
        if tally := self.batch.tally:
            each = count * (self.weights * self.mask).reshape(len(self.batch.places), -1, LANES).max(axis=2).sum(axis=1)
            tally.counts["operations"] += float(each.sum())
            tally.operations[self.batch.first : self.batch.first + len(each)] += each

    def _issue(self, verb: str, space: int, addresses: np.ndarray, active: np.ndarray, access: Access) -> None:
        op, tally, in_flight = access.op, self.batch.tally, self.batch.in_flight
        if tally:
            tally.access(verb, op, space, access, np.flatnonzero(active), self.weights[active], self.runs())
        if in_flight and space == LDS:
            in_flight.lds_access(self.executing(), access, is_write=verb != "load")
        elif in_flight:
            in_flight.global_access(self.executing(), op, self.each(addresses).reshape(-1, LANES), access.size)
