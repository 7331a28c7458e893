"""A kernel's grid, with the coordinates of all its steps as arrays."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

# The primitives with which a kernel asks where in the grid it is.
GRID_QUERIES = ("program_id", "num_programs", "axis_index")

ALL_STEPS = slice(None)


@dataclass(frozen=True)
class Grid:
    """A kernel's grid. Its steps are numbered in the order in which a TPU runs them: the last axis fastest."""

    sizes: tuple[int, ...]
    names: tuple[Any, ...] = ()
    hidden_axes: tuple[int, ...] = ()  # Those that `vmap` added, which `program_id` does not count.

    @property
    def steps(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def coordinates(self) -> list[np.ndarray]:
        """For each axis, an array with every step's index along it."""
        return [indices.ravel() for indices in np.indices(self.sizes, np.int32)]

    def answer(self, query: JaxprEqn, steps: slice | np.ndarray = ALL_STEPS) -> np.ndarray | None:
        """Return what one of the `GRID_QUERIES` gives at `steps`, or None if it asks about an axis of devices."""
        if query.primitive.name == "axis_index":
            name = query.params["axis_name"]
            return self.coordinates[self.names.index(name)][steps] if name in self.names else None
        visible_axes = [axis for axis in range(len(self.sizes)) if axis not in self.hidden_axes]
        axis = visible_axes[query.params["axis"]]
        if query.primitive.name == "program_id":
            return self.coordinates[axis][steps]
        return np.asarray(self.sizes[axis], np.int32)
