"""Global memory and LDS, each with a record per byte of who wrote it, to find races."""

from dataclasses import dataclass

import numpy as np

from maxagent.judge.amd.interpreter.findings import Finding, Findings

_BUFFER_BITS = 40  # Buffers lie this far apart, so an address that is out of range still names its buffer.


@dataclass(frozen=True)
class Access:
    """By the active lanes. `epochs` count the barriers that each one's workgroup has passed.

    `clock` counts the elements that a lane has computed since the last barrier.
    """

    addresses: np.ndarray
    size: int
    workgroups: np.ndarray
    waves: np.ndarray
    epochs: np.ndarray
    line: int
    clock: int

    def only(self, kept: np.ndarray, addresses: np.ndarray | None = None) -> "Access":
        lanes = self.addresses if addresses is None else addresses, self.workgroups, self.waves, self.epochs
        places, workgroups, waves, epochs = (one[kept] for one in lanes)
        return Access(places, self.size, workgroups, waves, epochs, self.line, self.clock)


def _runs(array: np.ndarray, size: int) -> np.ndarray:
    """A view whose element i is the `size` elements from i on, so that one index moves them all."""
    return np.ndarray((len(array) - size + 1,), f"V{size * array.itemsize}", array, strides=array.strides)


def _gather(array: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    return _runs(array, size)[starts].view(array.dtype).reshape(len(starts), size)


def _scatter(array: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> None:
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

    def __init__(self, buffers: list[Buffer], findings: Findings, garbage: int, checks: bool) -> None:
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
        loaded = np.full((len(access.addresses), access.size), self._garbage, np.uint8)
        for buffer, lanes, part in self.parts(access, "reads"):
            repeats = len(buffer.contents) < buffer.size
            rows = _gather(
                buffer.contents, part.addresses % (len(buffer.contents) // 2) if repeats else part.addresses, part.size
            )
            if self._checks and buffer.stamps is not None:
                if (unwritten := _gather(buffer.stamps, part.addresses, part.size) == _NEVER).any():
                    rows[unwritten] = self._garbage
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
                _scatter(buffer.contents, part.addresses, rows[lanes])
            else:
                self._checked_store(buffer, buffer.stamps, part, rows[lanes], is_atomic)

    def _checked_store(
        self, buffer: Buffer, stamps: np.ndarray, access: Access, rows: np.ndarray, is_atomic: bool
    ) -> None:
        own, before = _stamps(access), _gather(stamps, access.addresses, access.size)
        clash = unordered = _unordered(before, own) | (before == _ATOMIC)
        if is_atomic:
            buffer.by_atomic = np.zeros(buffer.size, bool) if buffer.by_atomic is None else buffer.by_atomic
            clash = unordered & ~_gather(buffer.by_atomic, access.addresses, access.size)
            own = np.where(unordered, np.uint32(_ATOMIC), own)
        if buffer.by_atomic is not None:
            _scatter(buffer.by_atomic, access.addresses, np.full(rows.shape, is_atomic))
        races = clash.any() and (clash & (_gather(buffer.contents, access.addresses, access.size) != rows)).any()
        _scatter(buffer.contents, access.addresses, rows)
        if races or (_gather(buffer.contents, access.addresses, access.size) != rows).any():
            text = f"two threads write different values to one place in {buffer.name}, in no fixed order"
            self._findings.add(Finding("error", "race", text, access.line))
        _scatter(stamps, access.addresses, np.broadcast_to(own, rows.shape))
        self._written.add(buffer)

    def barrier(self) -> None:
        """A later write would hide the one that these reads race with."""
        self._check(self._reads[self._reads_before_barrier :])
        self._reads_before_barrier = len(self._reads)

    def _check(self, reads: list[tuple[Buffer, Access]]) -> None:
        for buffer, read in reads:
            if buffer in self._written and buffer.stamps is not None:
                stamps = _gather(buffer.stamps, read.addresses, read.size)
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
# A wave that reads one word straight after a barrier loses it only if it stalls while another does all this.
_STRAIGHT_AFTER, _LONG_AFTER = 8, 40


class Lds:
    """Of a batch of workgroups, which `Access.workgroups` counts from `first`."""

    def __init__(self, size: int, first: int, count: int, findings: Findings, garbage: int, checks: bool) -> None:
        self._size, self._first, self._findings, self._checks = size, first, findings, checks
        self._garbage = garbage
        self._contents = np.full(count * size, garbage, np.uint8)
        self._stamps = np.zeros(count * size, np.uint8)
        self._reads: list[Access] = []
        self._writes: list[Access] = []

    def _placed(self, access: Access, verb: str) -> tuple[np.ndarray, Access]:
        inside = (access.addresses >= 0) & (access.addresses <= self._size - access.size)
        if not inside.all():
            # The chip drops it, unless the allocation happens to be rounded up that far.
            text = f"it {verb} LDS at byte {access.addresses[~inside][0]}, and the kernel has {self._size} bytes of it"
            self._findings.add(Finding("error" if verb == "writes" else "warning", "out-of-range", text, access.line))
        return inside, access.only(inside, access.addresses + (access.workgroups - self._first) * self._size)

    def load(self, access: Access, is_atomic: bool = False) -> np.ndarray:
        loaded = np.full((len(access.addresses), access.size), self._garbage, np.uint8)
        inside, access = self._placed(access, "reads")
        if not inside.any():
            return loaded
        loaded[inside] = _gather(self._contents, access.addresses, access.size)
        if self._checks:
            if not _gather(self._stamps, access.addresses, access.size).all():
                self._findings.add(
                    Finding("warning", "uninitialised", "it reads LDS that nothing has written", access.line)
                )
            self._reads += [] if is_atomic else [access]
        return loaded

    def store(self, access: Access, rows: np.ndarray, is_atomic: bool = False) -> None:
        inside, access = self._placed(access, "writes")
        if not inside.any():
            return
        rows = rows[inside]
        if not self._checks:
            return _scatter(self._contents, access.addresses, rows)
        clash = self._by_others(access, atomics_too=not is_atomic)
        races = clash.any() and (clash & (_gather(self._contents, access.addresses, access.size) != rows)).any()
        _scatter(self._contents, access.addresses, rows)
        if races or (_gather(self._contents, access.addresses, access.size) != rows).any():
            text = "two threads write different values to one place in LDS, with no barrier between them"
            self._findings.add(Finding("error", "race", text, access.line))
        own = np.uint8(_ATOMIC) if is_atomic else (access.waves + _FIRST_WAVE)[:, None]
        _scatter(self._stamps, access.addresses, np.broadcast_to(own, rows.shape))
        self._writes.append(access)

    def _by_others(self, access: Access, atomics_too: bool = True) -> np.ndarray:
        stamps = _gather(self._stamps, access.addresses, access.size)
        return (stamps >= (_ATOMIC if atomics_too else _FIRST_WAVE)) & (stamps != (access.waves + _FIRST_WAVE)[:, None])

    def barrier(self, arrived: np.ndarray) -> None:
        """Of the workgroups that have `arrived`. Whichever came first, a read and another wave's write are a race."""
        if self._writes:
            for read in self._reads:
                if (clash := self._by_others(read)).any():
                    self._report_race(read, clash)
            stamps = self._stamps.reshape(len(arrived), -1)
            np.minimum(stamps, np.where(arrived, _EARLIER, 255).astype(np.uint8)[:, None], out=stamps)
        for accesses in (self._reads, self._writes):
            waiting = [] if arrived.all() else [one.only(~arrived[one.workgroups - self._first]) for one in accesses]
            accesses[:] = [one for one in waiting if len(one.addresses)]

    def _report_race(self, read: Access, clash: np.ndarray) -> None:
        lane, byte = np.argwhere(clash)[0]
        place = read.addresses[lane] + byte
        write = next(
            one for one in self._writes if ((one.addresses <= place) & (place < one.addresses + one.size)).any()
        )
        is_one_word = read.size <= 8 and len(np.unique(read.addresses % self._size)) == 1
        is_unlikely = is_one_word and read.clock <= _STRAIGHT_AFTER and write.clock >= read.clock + _LONG_AFTER
        where = f" on line {write.line}" * bool(write.line)
        text = f"wave {read.waves[lane]} reads LDS that another wave writes{where}, with no barrier between them"
        self._findings.add(Finding("warning" if is_unlikely else "error", "race", text, read.line))
