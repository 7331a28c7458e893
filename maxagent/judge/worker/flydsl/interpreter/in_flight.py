"""Accesses to LDS that a wave has issued and not yet waited for. Until it does, they may happen at any time.

A copy from global memory counts on `vmcnt`, and a load or a store on `lgkmcnt`. Each counter's operations end in
order. Arrays that are "by wave" have `MOST_WAVES` places for each workgroup of the batch.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.dataflow import pointer_origins, uses_of_lds_loads
from maxagent.judge.worker.flydsl.interpreter.findings import Finding, Findings
from maxagent.judge.worker.flydsl.interpreter.memory import Access, Lds, gather, is_copy, scatter
from maxagent.judge.worker.flydsl.ir import Block, Operation

MOST_WAVES = 16
_WIDEST = 16  # The bytes that one instruction moves for a lane.
_GUARDED, _SERIAL = MOST_WAVES, 2 * MOST_WAVES  # A byte's tag adds these multiples to its copy's wave.


def _is_asynchronous(op: Operation) -> bool:
    """LLVM adds no wait for such a copy, except at a `wait.asyncmark`."""
    return op.name.endswith(".async.lds")


def _has_alias_scopes(op: Operation) -> bool:
    return "alias_scopes" in op.attributes or "noalias_scopes" in op.attributes


@dataclass
class Pending:
    """`issued`, `others` and `marks` are its queue's counts by wave, from which those behind it are counted.

    LLVM may move another access ahead of it, so `others` is taken only at the next scheduling boundary.
    """

    serial: int
    access: Access
    waves: np.ndarray
    issued: np.ndarray
    marks: np.ndarray
    others: np.ndarray | None = None


class Queue:
    """The accesses of one kind. `others` counts what else is on their counter.

    `landed` is, by wave, the serial number up to which it has waited.
    """

    def __init__(self, count: int) -> None:
        self.pending: list[Pending] = []
        self.serial = 0
        self.landed, self.issued, self.others, self.marks = np.zeros((4, count), np.int64)

    def issue(self, waves: np.ndarray, access: Access) -> None:
        self.serial += 1
        self.issued += waves
        self.pending.append(Pending(self.serial, access, waves, self.issued.copy(), self.marks.copy()))

    def fix_order(self) -> None:
        for entry in self.pending:
            if entry.others is None:
                entry.others = self.others.copy()

    def wait(self, waves: np.ndarray, most_left: int) -> None:
        self.fix_order()
        for entry in self.pending:
            assert entry.others is not None
            behind = self.issued - entry.issued + self.others - entry.others
            self.land(waves & entry.waves & (behind >= most_left), entry.serial)

    def land(self, waves: np.ndarray, serial: int | np.ndarray) -> None:
        self.landed = np.maximum(self.landed, waves * serial)
        self.pending = [entry for entry in self.pending if (self.landed[entry.waves] < entry.serial).any()]


class InFlight:
    """Of a batch of workgroups. Methods take the `waves` that execute an operation, as a mask by wave."""

    def __init__(self, kernel: Block, arrays: int, lds: Lds, findings: Findings) -> None:
        self._lds, self._findings = lds, findings
        self._origins, self._has_one_array = pointer_origins(kernel), arrays == 1
        self.count = lds.count * MOST_WAVES
        self.copies, self.stores, self.loads = Queue(self.count), Queue(self.count), Queue(self.count)
        self.uses = uses_of_lds_loads(kernel)
        self._tags = np.zeros(lds.count * lds.size, np.int32)  # Of the last copy to each byte.
        self._unmerged: dict[tuple[str, bytes], list[int]] = defaultdict(list)

    def fix_order(self) -> None:
        """At an operation across which LLVM moves no access."""
        self.copies.fix_order()
        self.stores.fix_order()
        self.loads.fix_order()
        self._unmerged.clear()

    def release(self, waves: np.ndarray) -> None:
        """A fence that releases LDS to the workgroup."""
        self.wait_for_lds(waves, 0)
        self._land_synchronous_copies(waves)

    def wait_for_lds(self, waves: np.ndarray, most_left: int) -> None:
        self.stores.wait(waves, most_left)
        self.loads.wait(waves, most_left)

    def use_loads(self, waves: np.ndarray, op: Operation) -> None:
        """LLVM waits for a load before the first use of its result."""
        for load in self.loads.pending:
            if load.access.op in self.uses[op]:
                self.loads.land(waves & load.waves, load.serial)

    def wait_for_marks(self, waves: np.ndarray, most_left: int) -> None:
        for copy in self.copies.pending:
            if _is_asynchronous(copy.access.op):
                self.copies.land(waves & copy.waves & (self.copies.marks - copy.marks > most_left), copy.serial)

    def _land_synchronous_copies(self, waves: np.ndarray) -> None:
        for copy in self.copies.pending:
            if not _is_asynchronous(copy.access.op):
                self.copies.land(waves & copy.waves, copy.serial)

    def global_access(self, waves: np.ndarray, op: Operation, addresses: np.ndarray, size: int) -> None:
        """`addresses` has a row for each wave. Only what is sure to be an instruction of its own is counted."""
        if is_copy(op) or not self.copies.pending:
            return
        may_be_scalar = op.name == "llvm.load" and (addresses == addresses[:, :1]).all()
        start = int(addresses[0, 0])
        starts = self._unmerged[op.name, (addresses - start).tobytes()]
        if not may_be_scalar and all(abs(start - other) >= _WIDEST for other in starts):
            starts.append(start)
            self.copies.others += waves * -(-size // _WIDEST)

    def lds_access(self, waves: np.ndarray, access: Access, is_write: bool) -> None:
        op, placed = access.op, self._lds.placed(access, "writes" if is_write else "reads")[1]
        if is_copy(op):
            self._issue_copy(waves, placed)
            return
        if self.copies.pending:
            self._meet_own_copies(waves, placed, "overwrites" if is_write else "reads")
        own, other = (self.stores, self.loads) if is_write else (self.loads, self.stores)
        own.issue(waves, placed)
        other.others += waves

    def _issue_copy(self, waves: np.ndarray, access: Access) -> None:
        """A guarded one is one that LLVM's alias analysis can relate to the accesses that it overlaps."""
        self.copies.issue(waves, access)
        op = access.op
        is_guarded = self._origins[op] == "array" and not _is_asynchronous(op) and not _has_alias_scopes(op)
        tags = self.copies.serial * _SERIAL + is_guarded * _GUARDED + access.waves.astype(np.int32)
        if len(tags):
            scatter(self._tags, access.addresses, np.broadcast_to(tags[:, None], (len(tags), access.size)))

    def _meet_own_copies(self, waves: np.ndarray, access: Access, verb: str) -> None:
        """LLVM waits for every copy before an access that it knows nothing about, and else for those it may alias."""
        op = access.op
        if not _has_alias_scopes(op) and (self._has_one_array or self._origins[op] == "integer"):
            self._land_synchronous_copies(waves)
        if not len(access.addresses):
            return
        tags, owners = gather(self._tags, access.addresses, access.size), self._places(access)
        serials = tags // _SERIAL * (tags % MOST_WAVES == access.waves[:, None])
        if (serials <= self.copies.landed[owners, None]).all():
            return
        if not _has_alias_scopes(op):
            awaited = np.zeros(self.count, np.int64)
            np.maximum.at(awaited, owners, (serials * (tags & _GUARDED != 0)).max(axis=1))
            self.copies.land(waves, awaited)
        if (serials > self.copies.landed[owners, None]).any():
            text = f"it {verb} LDS that its own copy may still be writing, with no s_waitcnt that covers the copy"
            self._findings.add(Finding("error", "race", text, op.line))

    def _places(self, access: Access) -> np.ndarray:
        return (access.workgroups - self._lds.first) * MOST_WAVES + access.waves

    def pass_barrier(self) -> None:
        """What is still in flight races with the other waves on this side of the barrier too."""
        for queue in (self.copies, self.stores, self.loads):
            for entry in queue.pending:
                late = entry.access.only(queue.landed[self._places(entry.access)] < entry.serial)
                self._lds.carry_over(late, is_write=queue is not self.loads)
