"""The local data share (LDS), which is the memory that a workgroup's waves share.

To find races, each byte has a stamp that says which wave has written it since the last barrier.
"""

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.access import Access, garbage_bytes, is_direct_copy
from maxagent.judge.worker.flydsl.interpreter.findings import Finding, Findings
from maxagent.judge.worker.flydsl.ir import Operation

# A stamp is one of these three, or else `_FIRST_WAVE` plus the number of the wave.
_NEVER_WRITTEN = 0
_BEFORE_BARRIER = 1
_ATOMIC = 2
_FIRST_WAVE = 3


class Lds:
    """The LDS of a batch of `workgroups`, with `size` bytes for each, one after another.

    A race between a `tolerated` pair of a load and a store is only a warning, if all lanes load from one address.
    """

    def __init__(
        self,
        size: int,
        workgroups: range,
        findings: Findings,
        garbage: int | None,
        finds_races: bool,
        tolerated: set[tuple[Operation, Operation]],
    ) -> None:
        self.size, self.workgroups = size, workgroups
        self._findings, self._garbage, self._finds_races, self._tolerated = findings, garbage, finds_races, tolerated
        self._contents = garbage_bytes((len(workgroups) * size,), garbage)
        self._stamps = np.full(len(workgroups) * size, _NEVER_WRITTEN, np.uint8)
        # These are the accesses since the last barrier.
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        # These were issued before the last barrier, and may happen after it because nothing waited for them.
        self._late_reads: list[Access] = []
        self._late_writes: list[Access] = []

    def positions_in_batch(self, access: Access) -> np.ndarray:
        """For each lane, the position of its workgroup in the batch."""
        return access.workgroups - self.workgroups.start

    def locate(self, access: Access, *, is_write: bool) -> tuple[np.ndarray, Access]:
        """The mask of the lanes that are in range, and their access by offsets into the whole batch's LDS."""
        inside = (access.addresses >= 0) & (access.addresses <= self.size - access.size)
        if not inside.all():
            # The chip drops it, unless the allocation happens to be rounded up that far.
            verb = "writes" if is_write else "reads"
            text = f"it {verb} LDS at byte {access.addresses[~inside][0]}, and the kernel has {self.size} bytes of it"
            self._findings.add(Finding("error" if is_write else "warning", "out-of-range", text, access.line))
        offsets = access.addresses + self.positions_in_batch(access) * self.size
        return inside, access.at(offsets).only(inside)

    def load(self, access: Access, is_atomic: bool = False) -> np.ndarray:
        """Each lane's bytes. Those that are out of range or unwritten are garbage."""
        loaded = garbage_bytes((len(access.addresses), access.size), self._garbage)
        inside, access = self.locate(access, is_write=False)
        if access.is_empty:
            return loaded
        loaded[inside] = access.gather(self._contents)
        if self._finds_races:
            if (access.gather(self._stamps) == _NEVER_WRITTEN).any():
                text = "it reads LDS that nothing has written"
                self._findings.add(Finding("warning", "uninitialised", text, access.line))
            if not is_atomic:
                self._reads.append(access)
        return loaded

    def store(self, access: Access, rows: np.ndarray, is_atomic: bool = False) -> None:
        inside, access = self.locate(access, is_write=True)
        if access.is_empty:
            return
        if not self._finds_races:
            access.scatter(self._contents, rows[inside])
            return
        is_contested = self._is_written_by_others(access, ignores_atomics=is_atomic)
        if access.write_and_compare(self._contents, rows[inside], is_contested):
            text = "two threads write different values to one place in LDS, with no barrier between them"
            self._findings.add(Finding("error", "race", text, access.line))
        self._stamp(access, is_atomic)
        self._writes.append(access)

    def barrier(self, has_arrived: np.ndarray) -> None:
        """End the epoch of the workgroups in this mask. A read and another wave's write in it race, in either order."""
        if self._writes or self._late_writes:
            for read in self._reads:
                self._check_read(read, is_late=False)
            for read in self._late_reads:
                self._check_read(read, is_late=True)
            stamps = self._stamps.reshape(len(has_arrived), -1)
            highest_stamps = np.where(has_arrived, _BEFORE_BARRIER, 255).astype(np.uint8)
            np.minimum(stamps, highest_stamps[:, None], out=stamps)
        for accesses in (self._reads, self._writes, self._late_reads, self._late_writes):
            accesses[:] = self._of_other_workgroups(accesses, has_arrived)

    def carry_over(self, access: Access, is_write: bool) -> None:
        """Note an access from before the last barrier that may happen after it."""
        if access.is_empty:
            return
        if is_write:
            self._stamp(access, is_atomic=access.op.name in ("llvm.atomicrmw", "llvm.cmpxchg"))
            self._late_writes.append(access)
        else:
            self._late_reads.append(access)

    def _of_other_workgroups(self, accesses: list[Access], has_arrived: np.ndarray) -> list[Access]:
        """The parts of the accesses that belong to workgroups that are not at the barrier."""
        if has_arrived.all():
            return []
        parts = (access.only(~has_arrived[self.positions_in_batch(access)]) for access in accesses)
        return [part for part in parts if not part.is_empty]

    def _stamp(self, write: Access, is_atomic: bool) -> None:
        write.scatter(self._stamps, np.uint8(_ATOMIC) if is_atomic else _stamps_of(write))

    def _is_written_by_others(self, access: Access, ignores_atomics: bool = False) -> np.ndarray:
        """Whether another wave has written each of the access's bytes since the last barrier."""
        stamps = access.gather(self._stamps)
        lowest_racing_stamp = _FIRST_WAVE if ignores_atomics else _ATOMIC
        return (stamps >= lowest_racing_stamp) & (stamps != _stamps_of(access))

    def _check_read(self, read: Access, is_late: bool) -> None:
        """Report the writes that the read races with, up to the first that is an error."""
        is_contested = self._is_written_by_others(read)
        if not is_contested.any():
            return
        contested_bytes = read.byte_addresses()[is_contested]
        is_broadcast = len(np.unique(read.addresses % self.size)) == 1
        no_wait = "with no s_waitcnt before the barrier that covers the"
        timely_write_lacks = f"{no_wait} read" if is_late else "with no barrier between them"
        suspects = [(write, f"{no_wait} write") for write in self._late_writes]
        suspects += [(write, timely_write_lacks) for write in self._writes]

        for write, what_is_lacking in suspects:
            if is_late and is_direct_copy(write.op):
                continue  # The load is served before a later copy is back from global memory.
            if not np.isin(contested_bytes, write.byte_addresses()).any():
                continue
            where = f" on line {write.line}" if write.line else ""
            text = f"it reads LDS that another wave writes{where}, {what_is_lacking}"
            is_tolerated = is_broadcast and (read.op, write.op) in self._tolerated
            self._findings.add(Finding("warning" if is_tolerated else "error", "race", text, read.line))
            if not is_tolerated:
                return


def _stamps_of(access: Access) -> np.ndarray:
    """A column with each lane's own stamp."""
    return (access.waves + _FIRST_WAVE)[:, None]
