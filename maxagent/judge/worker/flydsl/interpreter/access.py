"""An access to memory by many lanes at once, and the array operations with which both memories carry one out."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from maxagent.judge.worker.flydsl.ir import Operation

AccessKind = Literal["load", "store", "atomic"]

_NOISE = np.random.default_rng(0)


@dataclass(frozen=True)
class Access:
    """An operation's access to `size` bytes in each of its active lanes. Each array has an entry for each of those."""

    addresses: np.ndarray
    size: int
    workgroups: np.ndarray  # They are numbered in the order in which they run.
    waves: np.ndarray  # They are numbered within their workgroup.
    epochs: np.ndarray  # How many barriers each lane's workgroup has passed.
    op: Operation

    @property
    def line(self) -> int:
        return self.op.line

    @property
    def is_empty(self) -> bool:
        return not len(self.addresses)

    def only(self, lanes: np.ndarray) -> "Access":
        """The part of the access that the lanes in this mask make."""
        return Access(
            self.addresses[lanes], self.size, self.workgroups[lanes], self.waves[lanes], self.epochs[lanes], self.op
        )

    def at(self, addresses: np.ndarray) -> "Access":
        """The same lanes' access to other addresses."""
        return replace(self, addresses=addresses)

    def byte_addresses(self) -> np.ndarray:
        """For each lane, a row with the address of each of its bytes."""
        return self.addresses[:, None] + np.arange(self.size)

    def gather(self, array: np.ndarray) -> np.ndarray:
        """For each lane, a row with its `size` elements of an array that has one element for each byte of memory."""
        return _windows(array, self.size)[self.addresses].view(array.dtype).reshape(len(self.addresses), self.size)

    def scatter(self, array: np.ndarray, values: np.ndarray | np.generic) -> None:
        """Write each lane's row of `values` to such an array. They are broadcast, and the last lane wins."""
        rows = np.broadcast_to(values, (len(self.addresses), self.size))
        windows = _windows(array, self.size)
        windows[self.addresses] = np.ascontiguousarray(rows, array.dtype).view(windows.dtype)[:, 0]

    def write_and_compare(self, contents: np.ndarray, rows: np.ndarray, is_contested: np.ndarray) -> bool:
        """Write `rows` to `contents`, and return whether the result depends on the order of the writers.

        It does if the write changes a byte that `is_contested` by an earlier writer, or if its own lanes disagree.
        """
        changes_contested_byte = is_contested.any() and (is_contested & (self.gather(contents) != rows)).any()
        self.scatter(contents, rows)
        return bool(changes_contested_byte or (self.gather(contents) != rows).any())


def is_direct_copy(op: Operation) -> bool:
    """Whether the operation copies from global memory straight to LDS."""
    return op.name.endswith(".lds")


def garbage_bytes(shape: tuple[int, ...], garbage: int | None) -> np.ndarray:
    """The contents of memory that nothing has written: the byte `garbage`, or noise if that is None."""
    if garbage is None:
        return _NOISE.integers(256, size=shape, dtype=np.uint8)
    return np.full(shape, garbage, np.uint8)


def _windows(array: np.ndarray, size: int) -> np.ndarray:
    """A view whose element `i` is the `size` elements from `i` on, so that one index moves them all."""
    return np.ndarray((len(array) - size + 1,), f"V{size * array.itemsize}", array, strides=array.strides)
