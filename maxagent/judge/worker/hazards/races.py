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
Region = tuple[range, ...]

_WHOLE_AXIS = range(2**31)
_MOST_AXES = 8  # Further axes are compared one region at a time.


@dataclass(frozen=True)
class Access:
    clock: np.ndarray  # A vector clock: one count for each core, and for each of some lanes that copies run in.
    is_write: bool
    source_info: Any

    def happened_before(self, other: "Access") -> bool:
        return bool((self.clock <= other.clock).all() and (self.clock < other.clock).any())

    def races_with(self, other: "Access") -> bool:
        is_ordered = self.happened_before(other) or other.happened_before(self)
        return (self.is_write or other.is_write) and not is_ordered

    def supersedes(self, earlier: "Access") -> bool:
        """In one region, whatever would race with `earlier` from now on would race with this access too."""
        return (self.is_write or not earlier.is_write) and earlier.happened_before(self)


class RaceDetector:
    """It has the two methods that the interpreters call. `race` is the first pair of accesses that race."""

    def __init__(self) -> None:
        self.race: tuple[Access, Access] | None = None
        self._buffers: dict[Hashable, _History] = defaultdict(_History)
        self._lock = threading.Lock()

    def start_kernel(self) -> "RaceDetector":
        """Each kernel's clocks and buffer numbers start afresh."""
        self._buffers.clear()
        return self

    def check_read(
        self, device: int, core: int, clock: np.ndarray, buffer: Hashable, index: Index, source_info: Any = None
    ) -> None:
        self._check(buffer, _region(index), Access(clock, False, source_info))

    def check_write(
        self, device: int, core: int, clock: np.ndarray, buffer: Hashable, index: Index, source_info: Any = None
    ) -> None:
        self._check(buffer, _region(index), Access(clock, True, source_info))

    def _check(self, buffer: Hashable, region: Region, access: Access) -> None:
        with self._lock:
            if self.race or not all(region):
                return
            history = self._buffers[buffer]
            if access.is_write or history.was_written:
                rivals = (earlier for earlier in history.overlapping(region) if earlier.races_with(access))
                self.race = next(((earlier, access) for earlier in rivals), None)
            history.add(region, access)


class _History:
    """The accesses to one buffer, by region. The regions' bounds are kept in an array, to search them all at once."""

    def __init__(self) -> None:
        self.was_written = False
        self._accesses: dict[Region, list[Access]] = {}
        self._regions: list[Region] = []
        self._bounds = np.zeros((2, _MOST_AXES, 16), np.int64)  # Starts and stops, by axis and region.

    def add(self, region: Region, access: Access) -> None:
        if region not in self._accesses:
            if len(self._regions) == self._bounds.shape[-1]:
                self._bounds = np.concatenate([self._bounds, np.zeros_like(self._bounds)], axis=-1)
            self._bounds[1, :, len(self._regions)] = _WHOLE_AXIS.stop
            for axis, places in enumerate(region[:_MOST_AXES]):
                self._bounds[:, axis, len(self._regions)] = places.start, places.stop
            self._regions.append(region)
        kept = [earlier for earlier in self._accesses.get(region, []) if not access.supersedes(earlier)]
        self._accesses[region] = [*kept, access]
        self.was_written |= access.is_write

    def overlapping(self, region: Region) -> Iterator[Access]:
        starts, stops = self._bounds[..., : len(self._regions)]
        is_near = np.ones(len(self._regions), bool)
        for axis, places in enumerate(region[:_MOST_AXES]):
            is_near &= (starts[axis] < places.stop) & (places.start < stops[axis])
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
    return any(place in longer for place in shorter)
