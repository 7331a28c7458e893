"""Global memory and LDS, each with a record per byte of who wrote it, to find races."""

from dataclasses import dataclass

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.findings import Finding, Findings
from maxagent.judge.worker.flydsl.ir import Operation

_BUFFER_BITS = 40  # Buffers lie this far apart, so an address that is out of range still names its buffer.
_NOISE = np.random.default_rng(0)


@dataclass(frozen=True)
class Access:
    """By the active lanes. `epochs` count the barriers that each one's workgroup has passed."""

    addresses: np.ndarray
    size: int
    workgroups: np.ndarray
    waves: np.ndarray
    epochs: np.ndarray
    op: Operation

    @property
    def line(self) -> int:
        return self.op.line

    def only(self, kept: np.ndarray, addresses: np.ndarray | None = None) -> "Access":
        lanes = self.addresses if addresses is None else addresses, self.workgroups, self.waves, self.epochs
        places, workgroups, waves, epochs = (one[kept] for one in lanes)
        return Access(places, self.size, workgroups, waves, epochs, self.op)


def is_copy(op: Operation) -> bool:
    """From global memory straight to LDS."""
    return op.name.endswith(".lds")


def _filled(shape: tuple[int, ...], garbage: int | None) -> np.ndarray:
    if garbage is None:
        return _NOISE.integers(256, size=shape, dtype=np.uint8)
    return np.full(shape, garbage, np.uint8)


def _runs(array: np.ndarray, size: int) -> np.ndarray:
    """A view whose element i is the `size` elements from i on, so that one index moves them all."""
    return np.ndarray((len(array) - size + 1,), f"V{size * array.itemsize}", array, strides=array.strides)


def gather(array: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    return _runs(array, size)[starts].view(array.dtype).reshape(len(starts), size)


def scatter(array: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> None:
    runs = _runs(array, rows.shape[1])
    runs[starts] = np.ascontiguousarray(rows, array.dtype).view(runs.dtype)[:, 0]


class Buffer:
    """`contents` may be shorter than `size`, and then repeat. Only one with `stamps` may be written."""

    def __init__(self, name: str, size: int, contents: np.ndarray | None) -> None:
        self.name, self.size = name, size
        self.contents = np.zeros(size, np.uint8) if contents is None else contents
        self.stamps = np.zeros(size, np.uint32) if contents is None else None
        self.by_atomic: np.ndarray | None = None  # Whether each byte's last write was one, once there has been any.

    def fill(self, element: bytes) -> None:
        assert self.stamps is not None
        self.contents.view(f"V{len(element)}")[:] = np.frombuffer(element, f"V{len(element)}")
        self.stamps[:] = _EARLIER


# A stamp is one of these, or a writer in this launch: 18 bits of workgroup, 4 of wave and 10 of epoch.
# In global memory, `_ATOMIC` stands for atomics of several waves in no fixed order.
_NEVER, _EARLIER, _ATOMIC = 0, 1, 2
_WORKGROUP_SHIFT, _WAVE_SHIFT, _LAST_EPOCH = 14, 10, 1023


def _stamps(access: Access) -> np.ndarray:
    workgroups = access.workgroups % (2**18 - 1) + 1
    stamps = workgroups << _WORKGROUP_SHIFT | access.waves.astype(np.int64) << _WAVE_SHIFT
    return (stamps | np.minimum(access.epochs, _LAST_EPOCH)).astype(np.uint32)[:, None]


def _unordered(stamps: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Whether another workgroup wrote each byte, or another wave with no barrier in between."""
    apart = stamps ^ own
    same_epoch = (apart & _LAST_EPOCH == 0) & (own & _LAST_EPOCH != _LAST_EPOCH)
    return (stamps > _ATOMIC) & ((apart >> _WORKGROUP_SHIFT != 0) | (same_epoch & (apart != 0)))


class GlobalMemory:
    """Unless it `checks`, it notices only accesses that are out of range, and keeps no stamps."""

    def __init__(self, buffers: list[Buffer], findings: Findings, garbage: int | None, checks: bool) -> None:
        self.buffers, self._findings, self._garbage, self._checks = buffers, findings, garbage, checks
        self._reads: list[tuple[Buffer, Access]] = []
        self._written: set[Buffer] = set()
        self._reads_before_barrier = 0

    @staticmethod
    def address_of(buffer: int) -> int:
        return buffer + 1 << _BUFFER_BITS

    def parts(self, access: Access, verb: str) -> list[tuple[Buffer, np.ndarray, Access]]:
        """Each buffer that is reached, with the lanes that are within it and their access by offset."""
        numbers = (access.addresses + (1 << _BUFFER_BITS - 1) >> _BUFFER_BITS) - 1
        offsets, parts = access.addresses - (numbers + 1 << _BUFFER_BITS), []
        for number in numbers[:1] if (numbers == numbers[:1]).all() else np.unique(numbers):
            if not 0 <= number < len(self.buffers):
                self._findings.add(Finding("error", "out-of-range", f"it {verb} an address in no tensor", access.line))
                continue
            buffer, lanes = self.buffers[number], numbers == number
            inside = lanes & (offsets >= 0) & (offsets <= buffer.size - access.size)
            if (outside := lanes & ~inside).any():
                text = f"it {verb} at byte {offsets[outside][0]} of {buffer.name}, which has {buffer.size} bytes"
                self._findings.add(Finding("error", "out-of-range", text, access.line))
            if inside.any():
                parts.append((buffer, inside, access.only(inside, offsets)))
        return parts

    def load(self, access: Access, is_atomic: bool = False) -> np.ndarray:
        loaded = _filled((len(access.addresses), access.size), self._garbage)
        for buffer, lanes, part in self.parts(access, "reads"):
            repeats = len(buffer.contents) < buffer.size
            rows = gather(
                buffer.contents, part.addresses % (len(buffer.contents) // 2) if repeats else part.addresses, part.size
            )
            if self._checks and buffer.stamps is not None:
                if (unwritten := gather(buffer.stamps, part.addresses, part.size) == _NEVER).any():
                    rows[unwritten] = _filled((unwritten.sum(),), self._garbage)
                    text = f"it reads a part of {buffer.name} that nothing has written"
                    self._findings.add(Finding("warning", "uninitialised", text, access.line))
                if not is_atomic:
                    self._reads.append((buffer, part))
            loaded[lanes] = rows
        return loaded

    def store(self, access: Access, rows: np.ndarray, is_atomic: bool = False) -> None:
        for buffer, lanes, part in self.parts(access, "writes"):
            if buffer.stamps is None:
                self._findings.add(Finding("error", "writes-input", f"it writes to {buffer.name}", access.line))
            elif not self._checks:
                scatter(buffer.contents, part.addresses, rows[lanes])
            else:
                self._checked_store(buffer, buffer.stamps, part, rows[lanes], is_atomic)

    def _checked_store(
        self, buffer: Buffer, stamps: np.ndarray, access: Access, rows: np.ndarray, is_atomic: bool
    ) -> None:
        own, before = _stamps(access), gather(stamps, access.addresses, access.size)
        clash = unordered = _unordered(before, own) | (before == _ATOMIC)
        if is_atomic:
            buffer.by_atomic = np.zeros(buffer.size, bool) if buffer.by_atomic is None else buffer.by_atomic
            clash = unordered & ~gather(buffer.by_atomic, access.addresses, access.size)
            own = np.where(unordered, np.uint32(_ATOMIC), own)
        if buffer.by_atomic is not None:
            scatter(buffer.by_atomic, access.addresses, np.full(rows.shape, is_atomic))
        races = clash.any() and (clash & (gather(buffer.contents, access.addresses, access.size) != rows)).any()
        scatter(buffer.contents, access.addresses, rows)
        if races or (gather(buffer.contents, access.addresses, access.size) != rows).any():
            text = f"two threads write different values to one place in {buffer.name}, in no fixed order"
            self._findings.add(Finding("error", "race", text, access.line))
        scatter(stamps, access.addresses, np.broadcast_to(own, rows.shape))
        self._written.add(buffer)

    def barrier(self) -> None:
        """A later write would hide the one that these reads race with."""
        self._check(self._reads[self._reads_before_barrier :])
        self._reads_before_barrier = len(self._reads)

    def _check(self, reads: list[tuple[Buffer, Access]]) -> None:
        for buffer, read in reads:
            if buffer in self._written and buffer.stamps is not None:
                stamps = gather(buffer.stamps, read.addresses, read.size)
                if (_unordered(stamps, _stamps(read)) | (stamps == _ATOMIC)).any():
                    text = f"it reads a part of {buffer.name} that another wave writes, in no fixed order"
                    self._findings.add(Finding("error", "race", text, read.line))

    def end_launch(self) -> None:
        self._check(self._reads)
        for buffer in self._written:
            assert buffer.stamps is not None
            buffer.stamps[buffer.stamps > _EARLIER] = _EARLIER
        self._reads, self._written, self._reads_before_barrier = [], set(), 0


_FIRST_WAVE = 3  # In LDS a stamp is one byte: this, plus the wave that wrote since the last barrier.


class Lds:
    """Of a batch of workgroups, which `Access.workgroups` counts from `first`.

    A race between a `tolerated` load and store is only a warning, if the load is of one place.
    """

    def __init__(
        self,
        size: int,
        first: int,
        count: int,
        findings: Findings,
        garbage: int | None,
        checks: bool,
        tolerated: set[tuple[Operation, Operation]],
    ) -> None:
        self.size, self.first, self.count = size, first, count
        self._findings, self._garbage, self._checks, self._tolerated = findings, garbage, checks, tolerated
        self._contents = _filled((count * size,), garbage)
        self._stamps = np.zeros(count * size, np.uint8)
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        self._late_reads: list[Access] = []
        self._late_writes: list[Access] = []

    def placed(self, access: Access, verb: str) -> tuple[np.ndarray, Access]:
        inside = (access.addresses >= 0) & (access.addresses <= self.size - access.size)
        if not inside.all():
            # The chip drops it, unless the allocation happens to be rounded up that far.
            text = f"it {verb} LDS at byte {access.addresses[~inside][0]}, and the kernel has {self.size} bytes of it"
            self._findings.add(Finding("error" if verb == "writes" else "warning", "out-of-range", text, access.line))
        return inside, access.only(inside, access.addresses + (access.workgroups - self.first) * self.size)

    def load(self, access: Access, is_atomic: bool = False) -> np.ndarray:
        loaded = _filled((len(access.addresses), access.size), self._garbage)
        inside, access = self.placed(access, "reads")
        if not inside.any():
            return loaded
        loaded[inside] = gather(self._contents, access.addresses, access.size)
        if self._checks:
            if not gather(self._stamps, access.addresses, access.size).all():
                self._findings.add(
                    Finding("warning", "uninitialised", "it reads LDS that nothing has written", access.line)
                )
            self._reads += [] if is_atomic else [access]
        return loaded

    def store(self, access: Access, rows: np.ndarray, is_atomic: bool = False) -> None:
        inside, access = self.placed(access, "writes")
        if not inside.any():
            return
        rows = rows[inside]
        if not self._checks:
            return scatter(self._contents, access.addresses, rows)
        clash = self._by_others(access, atomics_too=not is_atomic)
        races = clash.any() and (clash & (gather(self._contents, access.addresses, access.size) != rows)).any()
        scatter(self._contents, access.addresses, rows)
        if races or (gather(self._contents, access.addresses, access.size) != rows).any():
            text = "two threads write different values to one place in LDS, with no barrier between them"
            self._findings.add(Finding("error", "race", text, access.line))
        self._stamp(access, is_atomic)
        self._writes.append(access)

    def _by_others(self, access: Access, atomics_too: bool = True) -> np.ndarray:
        stamps = gather(self._stamps, access.addresses, access.size)
        return (stamps >= (_ATOMIC if atomics_too else _FIRST_WAVE)) & (stamps != (access.waves + _FIRST_WAVE)[:, None])

    def barrier(self, arrived: np.ndarray) -> None:
        """Of the workgroups that have `arrived`. Whichever came first, a read and another wave's write are a race."""
        if self._writes or self._late_writes:
            for read in (*self._reads, *self._late_reads):
                if (clash := self._by_others(read)).any():
                    self._report_race(read, clash)
            stamps = self._stamps.reshape(len(arrived), -1)
            np.minimum(stamps, np.where(arrived, _EARLIER, 255).astype(np.uint8)[:, None], out=stamps)
        for accesses in (self._reads, self._writes, self._late_reads, self._late_writes):
            waiting = [] if arrived.all() else [one.only(~arrived[one.workgroups - self.first]) for one in accesses]
            accesses[:] = [one for one in waiting if len(one.addresses)]

    def carry_over(self, access: Access, is_write: bool) -> None:
        """An access from before the last barrier that may happen after it."""
        if not len(access.addresses):
            return
        if is_write:
            self._stamp(access, is_atomic=access.op.name in ("llvm.atomicrmw", "llvm.cmpxchg"))
        (self._late_writes if is_write else self._late_reads).append(access)

    def _stamp(self, write: Access, is_atomic: bool) -> None:
        own = np.uint8(_ATOMIC) if is_atomic else (write.waves + _FIRST_WAVE)[:, None]
        scatter(self._stamps, write.addresses, np.broadcast_to(own, (len(write.addresses), write.size)))

    def _report_race(self, read: Access, clash: np.ndarray) -> None:
        places = (read.addresses[:, None] + np.arange(read.size))[clash]
        is_one_place = len(np.unique(read.addresses % self.size)) == 1
        no_wait = "with no s_waitcnt before the barrier that covers the"
        is_late = any(read is other for other in self._late_reads)
        for writes, lack in (
            (self._late_writes, f"{no_wait} write"),
            (self._writes, f"{no_wait} read" if is_late else "with no barrier between them"),
        ):
            for write in writes:
                if is_late and is_copy(write.op):
                    continue  # The load is served before a later copy is back from global memory.
                if np.isin(places, write.addresses[:, None] + np.arange(write.size)).any():
                    where = f" on line {write.line}" if write.line else ""
                    text = f"it reads LDS that another wave writes{where}, {lack}"
                    is_tolerated = is_one_place and (read.op, write.op) in self._tolerated
                    self._findings.add(Finding("warning" if is_tolerated else "error", "race", text, read.line))
                    if not is_tolerated:
                        return
