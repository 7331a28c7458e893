"""Running one program for the calls of one loop, from a cache for as long as each call extends the one before."""

from collections.abc import Sequence

import jax
import numpy as np

from maxagent.migration.emitted.support.decoding.programs import _Program, _Run
from maxagent.migration.emitted.support.decoding.rows import _is_length
from maxagent.migration.emitted.support.decoding.snapshots import _Uncompilable

_LEAST_CAPACITY = 32
_LEAST_CACHE_CAPACITY = 256  # With a cache, spare room costs little beside one more compilation.
_PROMPT_WIDTH = 64  # A long prompt is read in pieces of this many positions.
_FEWEST_FOR_WIDE = 4


def _capacity_for(length: int, least: int) -> int:
    return max(least, 1 << (length - 1).bit_length())


class _Runner:
    """Runs `program`, and holds the cache of the positions that it has computed."""

    def __init__(self, program: _Program) -> None:
        self.program = program
        sizes = [slot.shape[axis] for slot in program.steps.inputs for axis in slot.growing_axes]
        self._has_cache = program.may_cache and bool(sizes) and all(map(_is_length, sizes))
        self._cache: list[jax.Array] = []
        self._arrays: Sequence[jax.Array] = ()  # The inputs that the cache was computed from.
        self._length = 0

    def outputs(self, arrays: Sequence[jax.Array], length: int) -> list[jax.Array] | None:
        """The program's outputs, or None if the plain call might raise. Compiled code shows a bad index as NaN."""
        if self.program.overflows_at(length):
            raise _Uncompilable("it computes an integer of more than 32 bits")
        if self._has_cache and self._length:
            self._has_cache = length > self._length and _extends(arrays, self._arrays)
        run = self._run_new_rows(arrays, length) if self._has_cache else None
        if run is None:
            self._has_cache, self._cache = False, []
            capacity = _capacity_for(length, _LEAST_CAPACITY)
            run = self.program.run_whole(self.program.padded_inputs(arrays, capacity), capacity, length)
        return None if run.is_irregular else self.program.true_outputs(run, length)

    def _run_new_rows(self, arrays: Sequence[jax.Array], length: int) -> _Run | None:
        capacity = _capacity_for(length, _LEAST_CACHE_CAPACITY)
        inputs, run = self.program.padded_inputs(arrays, capacity), None
        while (start := self._length) < length:
            # The wide program takes one more compilation, which short prompts repay only if there are several.
            is_prompt = length - start > _FEWEST_FOR_WIDE
            is_repaid = self.program.single_rows + length - start > _PROMPT_WIDTH // 2
            width = _PROMPT_WIDTH if is_prompt and is_repaid and start + _PROMPT_WIDTH <= capacity else 1
            self.program.single_rows += is_prompt and width == 1
            self._length = min(start + width, length)
            run = self.program.run_rows(inputs, self._cache, capacity, range(start, self._length), width)
            self._cache, self._arrays = run.cache, arrays
            if not run.is_exact:
                self.program.may_cache = False
                return None
        return run


def _extends(arrays: Sequence[jax.Array], earlier: Sequence[jax.Array]) -> bool:
    """Whether each array begins with the earlier one."""
    for new, old in zip(arrays, earlier, strict=True):
        if new is old:
            continue
        if not isinstance(new.dtype, np.dtype):  # A random key.
            return False
        if np.asarray(new)[tuple(map(slice, old.shape))].tobytes() != np.asarray(old).tobytes():
            return False
    return True
