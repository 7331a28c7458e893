"""Which of a state's axes lie along the sublanes and the lanes of registers. The others are axes of the grid."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from maxagent.kernels.worker.drafter.fusion import DoesNotFit
from maxagent.kernels.worker.drafter.recurrence.axes import TIME
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.views import Axis, Labels

LANES, SUBLANES = 128, 8
_COST_OF_REDUCING_LANES = 2  # As a factor. It needs the cross-lane units, and waits for them at every step.


@dataclass(frozen=True)
class Layout:
    """The roles of a state's axes. A state with one axis has no `rows`."""

    batches: tuple[Axis, ...]
    rows: Axis | None
    columns: Axis

    def in_block(self, axes: Collection[Axis | None]) -> list[Axis]:
        """Return which of the rows and the columns are among `axes`."""
        return [axis for axis in (self.rows, self.columns) if axis and axis in axes]

    def passed(self, labels: Labels) -> Labels:
        """Return the axes with which the kernel takes or gives an array. None has a length of 1.

        Any vector lies along the lanes, since a column would take 128 times its size.
        """
        batches = [axis for axis in self.batches if axis in labels]
        in_block = self.in_block(labels)
        if len(in_block) < 2:
            return (*batches, TIME if TIME in labels else None, in_block[0] if in_block else None)
        rows_and_time = [axis for axis in labels if axis in (self.rows, TIME)]  # As stored, to save XLA a transpose.
        return (*batches, *rows_and_time, self.columns)


def choose_layout(sizes: Mapping[Axis, Size], reduced: set[Axis]) -> Layout:
    """Return the layout that wastes least of its registers, and has the `reduced` axes in them. Raises `DoesNotFit`."""
    axes = [axis for axis in sizes if axis != TIME]
    if len(axes) == 1:
        return Layout((), None, axes[0])

    def cost(pair: tuple[Axis, ...]) -> float:
        lengths = [sizes[axis].full for axis in pair]
        padded = [length + -length % tile for length, tile in zip(lengths, (SUBLANES, LANES), strict=True)]
        return float(math.prod(padded) / math.prod(lengths) * (_COST_OF_REDUCING_LANES if pair[1] in reduced else 1))

    # Among equals, the last axes stay last.
    pairs = [(rows, columns) for columns, rows in itertools.permutations(reversed(axes), 2)]
    possible = [pair for pair in pairs if reduced <= set(pair)]
    if not possible:
        raise DoesNotFit
    rows, columns = min(possible, key=cost)
    return Layout(tuple(axis for axis in axes if axis not in (rows, columns)), rows, columns)
