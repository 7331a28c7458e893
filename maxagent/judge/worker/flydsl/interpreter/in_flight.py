"""Accesses to LDS that a wave has issued and not yet waited for. Until it does, they may happen at any time.

The hardware counts a wave's unfinished copies from global memory on `vmcnt`, and its loads and stores on `lgkmcnt`.
Each counter's operations finish in order. An array that is "by wave" has `MOST_WAVES` slots for each workgroup of the
batch, and the `waves` that a method takes are a mask by wave of those that execute the operation.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.access import Access, is_direct_copy
from maxagent.judge.worker.flydsl.interpreter.dataflow import pointer_origins, uses_of_lds_loads
from maxagent.judge.worker.flydsl.interpreter.findings import Finding, Findings
from maxagent.judge.worker.flydsl.interpreter.lds import Lds
from maxagent.judge.worker.flydsl.ir import Block, Operation

MOST_WAVES = 16
_WIDEST_ACCESS = 16  # The most bytes that one instruction moves for a lane.

# Each byte of LDS has a tag for the last copy to it. From the lowest bits up, a tag holds the copy's wave, a flag, and
# the copy's serial number. The flag says that LLVM's alias analysis can relate the copy to the accesses it overlaps.
_LLVM_SEES_ALIASING = MOST_WAVES
_SERIAL_UNIT = 2 * MOST_WAVES


@dataclass
class _Pending:
    """An access that some wave has not waited for. The three counts are its queue's, by wave, when it was issued."""

    serial: int
    access: Access
    waves: np.ndarray
    issued: np.ndarray
    marks: np.ndarray
    # LLVM may move another access ahead of it, so this count is taken only at the next scheduling boundary.
    others: np.ndarray | None = None


class _Queue:
    """The accesses of one kind, in order. Its arrays are by wave."""

    def __init__(self, slots: int) -> None:
        self.pending: list[_Pending] = []
        self.last_serial = 0
        self.finished = np.zeros(slots, np.int64)  # The serial number up to which each wave has waited.
        self.issued = np.zeros(slots, np.int64)
        self.others = np.zeros(slots, np.int64)  # The accesses of other kinds that are on the same counter.
        self.marks = np.zeros(slots, np.int64)  # The `asyncmark`s that each wave has passed.

    def issue(self, waves: np.ndarray, access: Access) -> None:
        self.last_serial += 1
        self.issued += waves
        self.pending.append(_Pending(self.last_serial, access, waves, self.issued.copy(), self.marks.copy()))

    def fix_order(self) -> None:
        """Note that all further accesses are certain to come after the pending ones."""
        for entry in self.pending:
            if entry.others is None:
                entry.others = self.others.copy()

    def wait(self, waves: np.ndarray, most_left: int) -> None:
        """Wait until the counter is at most `most_left`. That finishes each access with so many behind it."""
        self.fix_order()
        for entry in self.pending:
            assert entry.others is not None
            behind = (self.issued - entry.issued) + (self.others - entry.others)
            self.finish(waves & entry.waves & (behind >= most_left), entry.serial)

    def finish(self, waves: np.ndarray, serial: int | np.ndarray) -> None:
        """Note that these waves have waited for their accesses up to this serial number."""
        self.finished = np.maximum(self.finished, np.where(waves, serial, 0))
        self.pending = [entry for entry in self.pending if (self.finished[entry.waves] < entry.serial).any()]


class InFlight:
    """The unfinished accesses of a batch of workgroups, whose kernel has `lds_arrays` arrays in LDS."""

    def __init__(self, kernel: Block, lds_arrays: int, lds: Lds, findings: Findings) -> None:
        self._lds, self._findings = lds, findings
        self._pointer_origins, self._has_one_array = pointer_origins(kernel), lds_arrays == 1
        self.loads_used_by = uses_of_lds_loads(kernel)
        self._slots = len(lds.workgroups) * MOST_WAVES
        self._copies, self._stores, self._loads = _Queue(self._slots), _Queue(self._slots), _Queue(self._slots)
        self._tags = np.zeros(len(lds.workgroups) * lds.size, np.int32)
        # Where the accesses to global memory since the last scheduling boundary start, by their name and pattern.
        self._global_starts: dict[tuple[str, bytes], list[int]] = defaultdict(list)

    def fix_order(self) -> None:
        """Pass a scheduling boundary, which is an operation across which LLVM moves no access."""
        self._copies.fix_order()
        self._stores.fix_order()
        self._loads.fix_order()
        self._global_starts.clear()

    def wait_for_copies(self, waves: np.ndarray, most_left: int) -> None:
        """Carry out `s_waitcnt vmcnt(most_left)`."""
        self._copies.wait(waves, most_left)

    def wait_for_lds(self, waves: np.ndarray, most_left: int) -> None:
        """Carry out `s_waitcnt lgkmcnt(most_left)`."""
        self._stores.wait(waves, most_left)
        self._loads.wait(waves, most_left)

    def release(self, waves: np.ndarray) -> None:
        """Carry out a fence that releases LDS to the workgroup."""
        self.wait_for_lds(waves, 0)
        self._finish_synchronous_copies(waves)

    def use_loads(self, waves: np.ndarray, op: Operation) -> None:
        """Finish the loads whose results the operation uses, as LLVM waits for them first."""
        for load in self._loads.pending:
            if load.access.op in self.loads_used_by[op]:
                self._loads.finish(waves & load.waves, load.serial)

    def mark(self, waves: np.ndarray) -> None:
        """Carry out an `asyncmark`."""
        self._copies.marks += waves

    def wait_for_marks(self, waves: np.ndarray, most_left: int) -> None:
        """Finish the asynchronous copies that have more than `most_left` marks behind them."""
        for copy in self._copies.pending:
            if _is_asynchronous(copy.access.op):
                marks_behind = self._copies.marks - copy.marks
                self._copies.finish(waves & copy.waves & (marks_behind > most_left), copy.serial)

    def global_access(self, waves: np.ndarray, op: Operation, addresses: np.ndarray, size: int) -> None:
        """Count an access to global memory on `vmcnt`, if it is sure to be a vector instruction of its own.

        `addresses` has a row for each wave.
        """
        if is_direct_copy(op) or not self._copies.pending:
            return
        may_be_scalar = op.name == "llvm.load" and (addresses == addresses[:, :1]).all()
        start = int(addresses[0, 0])
        starts_of_alike = self._global_starts[op.name, (addresses - start).tobytes()]
        may_be_merged = any(abs(start - other) < _WIDEST_ACCESS for other in starts_of_alike)
        if not may_be_scalar and not may_be_merged:
            starts_of_alike.append(start)
            instructions = -(-size // _WIDEST_ACCESS)
            self._copies.others[waves] += instructions

    def lds_access(self, waves: np.ndarray, access: Access, is_write: bool) -> None:
        """Issue an access to LDS, and report it if it overlaps a copy that its own wave has not waited for."""
        _, access = self._lds.locate(access, is_write=is_write)
        if is_direct_copy(access.op):
            self._issue_copy(waves, access)
            return
        if self._copies.pending:
            self._check_against_own_copies(waves, access, is_write)
        own_queue, other_queue = (self._stores, self._loads) if is_write else (self._loads, self._stores)
        own_queue.issue(waves, access)
        other_queue.others += waves

    def pass_barrier(self) -> None:
        """Hand what is still in flight to LDS, since it races with the other waves on this side of the barrier too."""
        for queue in (self._copies, self._stores, self._loads):
            for entry in queue.pending:
                is_unfinished = queue.finished[self._slots_of(entry.access)] < entry.serial
                self._lds.carry_over(entry.access.only(is_unfinished), is_write=queue is not self._loads)

    def _finish_synchronous_copies(self, waves: np.ndarray) -> None:
        for copy in self._copies.pending:
            if not _is_asynchronous(copy.access.op):
                self._copies.finish(waves & copy.waves, copy.serial)

    def _issue_copy(self, waves: np.ndarray, access: Access) -> None:
        self._copies.issue(waves, access)
        if access.is_empty:
            return
        op = access.op
        tags = self._copies.last_serial * _SERIAL_UNIT + access.waves.astype(np.int32)
        if self._pointer_origins[op] == "array" and not _is_asynchronous(op) and not _has_alias_scopes(op):
            tags += _LLVM_SEES_ALIASING
        access.scatter(self._tags, tags[:, None])

    def _check_against_own_copies(self, waves: np.ndarray, access: Access, is_write: bool) -> None:
        """Carry out the waits that LLVM adds before the access, and report a copy to its bytes that they leave.

        LLVM waits for every copy before an access that it knows nothing about, and else for those that it may alias.
        Alias scopes promise that there are none.
        """
        op = access.op
        llvm_adds_waits = not _has_alias_scopes(op)
        if llvm_adds_waits and (self._has_one_array or self._pointer_origins[op] == "integer"):
            self._finish_synchronous_copies(waves)
        if access.is_empty:
            return

        tags, slots = access.gather(self._tags), self._slots_of(access)
        is_own_copy = tags % MOST_WAVES == access.waves[:, None]
        serials = np.where(is_own_copy, tags // _SERIAL_UNIT, 0)

        def overlaps_unfinished_copy() -> bool:
            return bool((serials > self._copies.finished[slots, None]).any())

        if llvm_adds_waits and overlaps_unfinished_copy():
            seen_serials = np.where((tags & _LLVM_SEES_ALIASING) != 0, serials, 0)
            awaited = np.zeros(self._slots, np.int64)
            np.maximum.at(awaited, slots, seen_serials.max(axis=1))
            self._copies.finish(waves, awaited)
        if overlaps_unfinished_copy():
            verb = "overwrites" if is_write else "reads"
            text = f"it {verb} LDS that its own copy may still be writing, with no s_waitcnt that covers the copy"
            self._findings.add(Finding("error", "race", text, op.line))

    def _slots_of(self, access: Access) -> np.ndarray:
        """For each lane, its wave's slot in the arrays that are by wave."""
        return self._lds.positions_in_batch(access) * MOST_WAVES + access.waves


def _is_asynchronous(copy: Operation) -> bool:
    """LLVM adds no wait for such a copy, except at a `wait.asyncmark`."""
    return copy.name.endswith(".async.lds")


def _has_alias_scopes(op: Operation) -> bool:
    return "alias_scopes" in op.attributes or "noalias_scopes" in op.attributes
