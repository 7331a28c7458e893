"""The GPU's main memory. To find races, each byte of a writable buffer has a stamp that says who wrote it last."""

from typing import NamedTuple

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.access import Access, garbage_bytes
from maxagent.judge.worker.flydsl.interpreter.findings import Finding, Findings

_BUFFER_SPACING = 2**40  # Buffers lie this far apart, so an address that is out of range still names its buffer.

# A stamp is one of these three, or else a writer in this launch: 18 bits of workgroup, 4 of wave and 10 of epoch.
_NEVER_WRITTEN = 0
_EARLIER_LAUNCH = 1
_UNORDERED_ATOMICS = 2  # Atomics of several waves wrote it, in no fixed order.
_WORKGROUP_SHIFT, _WAVE_SHIFT = 14, 10
_WORKGROUP_STAMPS = 2**18 - 1
_EPOCH_MASK = 2**10 - 1  # Later epochs all get this value, and are taken to be ordered.


class Buffer:
    """One tensor's storage. An input is given its `contents`, which may be shorter than `size` and then repeat."""

    def __init__(self, name: str, size: int, contents: np.ndarray | None = None) -> None:
        self.name, self.size = name, size
        self.is_input = contents is not None
        self.contents = np.zeros(size, np.uint8) if contents is None else contents
        self.stamps = np.zeros(0 if self.is_input else size, np.uint32)
        self.was_atomic: np.ndarray | None = None  # Whether each byte's last write was an atomic, once any has been.

    def fill(self, element: bytes) -> None:
        """Repeat the element over the whole buffer, as a launch of its own would."""
        assert not self.is_input
        self.contents.view(f"V{len(element)}")[:] = np.frombuffer(element, f"V{len(element)}")
        self.stamps[:] = _EARLIER_LAUNCH

    def is_written(self, start: int, size: int) -> np.ndarray:
        """Whether each of these bytes has a value."""
        return np.ones(size, bool) if self.is_input else self.stamps[start : start + size] != _NEVER_WRITTEN

    def read(self, access: Access) -> np.ndarray:
        if len(self.contents) < self.size:
            # Only the first half repeats, so that an access that starts in it ends within the contents.
            access = access.at(access.addresses % (len(self.contents) // 2))
        return access.gather(self.contents)


class BufferAccess(NamedTuple):
    """The part of an access that falls within one buffer, with offsets into it for addresses."""

    buffer: Buffer
    lanes: np.ndarray  # A mask over the lanes of the whole access.
    access: Access


class GlobalMemory:
    """A program's buffers. Unless it `finds_races`, it keeps no stamps, and notices no reads of unwritten bytes."""

    def __init__(self, buffers: list[Buffer], findings: Findings, garbage: int | None, finds_races: bool) -> None:
        self.buffers, self._findings, self._garbage, self._finds_races = buffers, findings, garbage, finds_races
        # These describe the present launch.
        self._reads: list[tuple[Buffer, Access]] = []
        self._written: set[Buffer] = set()
        self._reads_before_barrier = 0

    @staticmethod
    def address_of(buffer_number: int) -> int:
        return (buffer_number + 1) * _BUFFER_SPACING

    def split_by_buffer(self, access: Access, *, is_write: bool) -> list[BufferAccess]:
        """Split an access among the buffers that it reaches. Lanes that are out of range are reported and left out."""
        verb = "writes" if is_write else "reads"
        nearest_starts = (access.addresses + _BUFFER_SPACING // 2) // _BUFFER_SPACING
        numbers, offsets = nearest_starts - 1, access.addresses - nearest_starts * _BUFFER_SPACING
        is_one_buffer = (numbers == numbers[:1]).all()  # It usually is, and then needs no sorting.
        parts = []
        for number in numbers[:1] if is_one_buffer else np.unique(numbers):
            if not 0 <= number < len(self.buffers):
                self._findings.add(Finding("error", "out-of-range", f"it {verb} an address in no tensor", access.line))
                continue
            buffer, lanes = self.buffers[number], numbers == number
            inside = lanes & (offsets >= 0) & (offsets <= buffer.size - access.size)
            outside = lanes & ~inside
            if outside.any():
                text = f"it {verb} at byte {offsets[outside][0]} of {buffer.name}, which has {buffer.size} bytes"
                self._findings.add(Finding("error", "out-of-range", text, access.line))
            if inside.any():
                parts.append(BufferAccess(buffer, inside, access.at(offsets).only(inside)))
        return parts

    def load(self, access: Access, is_atomic: bool = False) -> np.ndarray:
        """Each lane's bytes. Those that are out of range or unwritten are garbage."""
        loaded = garbage_bytes((len(access.addresses), access.size), self._garbage)
        for buffer, lanes, part in self.split_by_buffer(access, is_write=False):
            rows = buffer.read(part)
            if self._finds_races and not buffer.is_input:
                is_unwritten = part.gather(buffer.stamps) == _NEVER_WRITTEN
                if is_unwritten.any():
                    rows[is_unwritten] = garbage_bytes((is_unwritten.sum(),), self._garbage)
                    text = f"it reads a part of {buffer.name} that nothing has written"
                    self._findings.add(Finding("warning", "uninitialised", text, access.line))
                if not is_atomic:
                    self._reads.append((buffer, part))
            loaded[lanes] = rows
        return loaded

    def store(self, access: Access, rows: np.ndarray, is_atomic: bool = False) -> None:
        for buffer, lanes, part in self.split_by_buffer(access, is_write=True):
            if buffer.is_input:
                self._findings.add(Finding("error", "writes-input", f"it writes to {buffer.name}", access.line))
            elif self._finds_races:
                self._checked_store(buffer, part, rows[lanes], is_atomic)
            else:
                part.scatter(buffer.contents, rows[lanes])

    def _checked_store(self, buffer: Buffer, access: Access, rows: np.ndarray, is_atomic: bool) -> None:
        stamps = _stamps_of(access)
        is_contested = _is_unordered(access.gather(buffer.stamps), stamps)
        if is_atomic:
            if buffer.was_atomic is None:
                buffer.was_atomic = np.zeros(buffer.size, bool)
            stamps = np.where(is_contested, np.uint32(_UNORDERED_ATOMICS), stamps)
            is_contested &= ~access.gather(buffer.was_atomic)  # Atomics do not race with each other.
        if buffer.was_atomic is not None:
            access.scatter(buffer.was_atomic, np.bool_(is_atomic))
        if access.write_and_compare(buffer.contents, rows, is_contested):
            text = f"two threads write different values to one place in {buffer.name}, in no fixed order"
            self._findings.add(Finding("error", "race", text, access.line))
        access.scatter(buffer.stamps, stamps)
        self._written.add(buffer)

    def barrier(self) -> None:
        """Check the reads since the last barrier now, because a later write would hide the one that they race with."""
        self._check_reads(self._reads[self._reads_before_barrier :])
        self._reads_before_barrier = len(self._reads)

    def end_launch(self) -> None:
        """Check all of the launch's reads against its final writes, which every later launch may rely on."""
        self._check_reads(self._reads)
        for buffer in self._written:
            buffer.stamps[buffer.stamps > _EARLIER_LAUNCH] = _EARLIER_LAUNCH
        self._reads, self._written, self._reads_before_barrier = [], set(), 0

    def _check_reads(self, reads: list[tuple[Buffer, Access]]) -> None:
        for buffer, read in reads:
            if buffer in self._written and _is_unordered(read.gather(buffer.stamps), _stamps_of(read)).any():
                text = f"it reads a part of {buffer.name} that another wave writes, in no fixed order"
                self._findings.add(Finding("error", "race", text, read.line))


def _stamps_of(access: Access) -> np.ndarray:
    """A column with each lane's own stamp."""
    workgroups = (access.workgroups % _WORKGROUP_STAMPS + 1) << _WORKGROUP_SHIFT
    waves = access.waves.astype(np.int64) << _WAVE_SHIFT
    epochs = np.minimum(access.epochs, _EPOCH_MASK)
    return (workgroups | waves | epochs).astype(np.uint32)[:, None]


def _is_unordered(stamps: np.ndarray, own_stamps: np.ndarray) -> np.ndarray:
    """Whether nothing orders each byte's last write with our own access to it.

    That is so if another workgroup wrote it, or another wave did with no barrier in between.
    """
    differing_bits = stamps ^ own_stamps
    is_other_workgroup = (differing_bits >> _WORKGROUP_SHIFT) != 0
    is_same_epoch = ((differing_bits & _EPOCH_MASK) == 0) & ((own_stamps & _EPOCH_MASK) != _EPOCH_MASK)
    is_concurrent_wave = is_same_epoch & (differing_bits != 0)
    names_writer = stamps > _UNORDERED_ATOMICS
    return (names_writer & (is_other_workgroup | is_concurrent_wave)) | (stamps == _UNORDERED_ATOMICS)
