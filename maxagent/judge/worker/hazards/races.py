"""Finding races in Pallas's interpreters, in a time that stays small for a kernel of very many copies.

JAX's own detector compares each access to a buffer with every earlier one. This one takes its place, and looks only at
accesses that overlap and that no later one has superseded.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Index = tuple[slice | int, ...]  # As the interpreters give it. Axes that it leaves out are taken whole.
Region = tuple[range, ...]  # The elements that an index touches along each axis.

_WHOLE_AXIS = range(2**31)
_MAX_AXES = 8  # Further axes are compared one region at a time.


@dataclass(frozen=True)
class Access:
    """One read or write of a buffer, with the time at which it happened."""

    clock: np.ndarray  # A vector clock, with one entry for each core and some more that copies share.
    is_write: bool
    source_info: Any

    def happened_before(self, other: "Access") -> bool:
        return bool((self.clock <= other.clock).all() and (self.clock < other.clock).any())

    def races_with(self, other: "Access") -> bool:
        is_ordered = self.happened_before(other) or other.happened_before(self)
        return (self.is_write or other.is_write) and not is_ordered

    def supersedes(self, earlier: "Access") -> bool:
        """Whether, in one region, whatever would race with `earlier` from now on would race with this access too."""
        return (self.is_write or not earlier.is_write) and earlier.happened_before(self)


class RaceDetector:
    """Stands in for JAX's detector: the interpreters call `check_read` and `check_write` for every access.

    Afterwards, `race` is the first pair of accesses that race, or None.
    """

    def __init__(self) -> None:
        self.race: tuple[Access, Access] | None = None
        self._kernel: object = None
        self._buffers: dict[Hashable, _History] = defaultdict(_History)
        self._lock = threading.Lock()

    def check_read(
        self, kernel: object, clock: np.ndarray, buffer: Hashable, index: Index, source_info: Any = None
    ) -> None:
        self._check(kernel, buffer, _region(index), Access(clock, False, source_info))

    def check_write(
        self, kernel: object, clock: np.ndarray, buffer: Hashable, index: Index, source_info: Any = None
    ) -> None:
        self._check(kernel, buffer, _region(index), Access(clock, True, source_info))

    def _check(self, kernel: object, buffer: Hashable, region: Region, access: Access) -> None:
        with self._lock:
            if kernel is not self._kernel:  # Each kernel's clocks and buffer numbers start afresh.
                self._kernel = kernel
                self._buffers.clear()
            is_empty = any(len(positions) == 0 for positions in region)
            if self.race or is_empty:
                return
            history = self._buffers[buffer]
            if access.is_write or history.was_written:
                for earlier in history.overlapping(region):
                    if earlier.races_with(access):
                        self.race = earlier, access
                        break
            history.add(region, access)


class _History:
    """The accesses to one buffer, by region. The regions' bounds are kept in an array, to search them all at once."""

    def __init__(self) -> None:
        self.was_written = False
        self._accesses: dict[Region, list[Access]] = {}
        self._regions: list[Region] = []
        self._bounds = np.zeros((2, _MAX_AXES, 16), np.int64)  # Starts and stops, by axis and region.

    def add(self, region: Region, access: Access) -> None:
        if region not in self._accesses:
            self._add_region(region)
        kept = [earlier for earlier in self._accesses.get(region, []) if not access.supersedes(earlier)]
        self._accesses[region] = [*kept, access]
        self.was_written |= access.is_write

    def _add_region(self, region: Region) -> None:
        number = len(self._regions)
        if number == self._bounds.shape[-1]:
            self._bounds = np.concatenate([self._bounds, np.zeros_like(self._bounds)], axis=-1)
        starts, stops = self._bounds[..., number]
        stops[:] = _WHOLE_AXIS.stop
        for axis, positions in enumerate(region[:_MAX_AXES]):
            starts[axis], stops[axis] = positions.start, positions.stop
        self._regions.append(region)

    def overlapping(self, region: Region) -> Iterator[Access]:
        """Yield the accesses that share an element with `region`. Bounding boxes are compared first, all at once."""
        starts, stops = self._bounds[..., : len(self._regions)]
        is_near = np.ones(len(self._regions), bool)
        for axis, positions in enumerate(region[:_MAX_AXES]):
            is_near &= (starts[axis] < positions.stop) & (positions.start < stops[axis])
        for number in np.flatnonzero(is_near):
            other = self._regions[number]
            if all(map(_intersect, region, other)):
                yield from self._accesses[other]


def _region(index: Index) -> Region:
    return tuple(_WHOLE_AXIS[part] if isinstance(part, slice) else range(part, part + 1) for part in index)


def _intersect(first: range, second: range) -> bool:
    if first.step == second.step == 1:
        return max(first.start, second.start) < min(first.stop, second.stop)
    shorter, longer = sorted((first, second), key=len)
    return any(position in longer for position in shorter)
