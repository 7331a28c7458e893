"""One trace of a call, for all the lengths at which it holds, and its compiled forms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.decoding.lengths import _attribute_of_size, _Length, _size_at
from maxagent.migration.emitted.support.decoding.padded import _Padded, _room, _unchecked_indices
from maxagent.migration.emitted.support.decoding.resizing import _from_host, _with_shape
from maxagent.migration.emitted.support.decoding.rows import _gains_from_cache, _NewRows, _Rows
from maxagent.migration.emitted.support.decoding.snapshots import (
    _is_array_leaf,
    _refill,
    _Snapshot,
    _Uncompilable,
    _Unseen,
)
from maxagent.migration.emitted.support.decoding.steps import _Slot, _Steps
from maxagent.migration.emitted.support.decoding.surroundings import _Surroundings
from maxagent.migration.emitted.support.dtypes.autocast import _AUTOCAST


class _Growth(NamedTuple):
    """How the sizes of a call follow the length `n`: each is `slope * n + offset`. The one at `place` gives `n`."""

    slopes: list[int]
    offsets: list[int]
    place: int | None

    def length_of(self, sizes: Sequence[int]) -> int:
        return 1 if self.place is None else sizes[self.place] - self.offsets[self.place]

    def sizes_at(self, length: Any) -> list[Any]:
        return [slope * length + offset for slope, offset in zip(self.slopes, self.offsets, strict=True)]


def _growth_between(before: _Snapshot, after: _Snapshot) -> _Growth | None:
    """The growth from one call to the next, if they have one structure and nothing shrinks."""
    if before.structure.nodes != after.structure.nodes:
        return None
    sizes = before.sizes()
    gains = [new - old for old, new in zip(sizes, after.sizes(), strict=True)]
    step = min(filter(None, gains), default=1)
    if step < 0 or any(gain % step for gain in gains):
        return None
    slopes = [gain // step for gain in gains]
    # The length is the longest of the sizes that grow slowest: that of the tokens, beside a cache or a position.
    place = max((place for place, slope in enumerate(slopes) if slope == 1), key=sizes.__getitem__, default=None)
    is_axis = place is not None and any(sizes[place] in array.shape for array in before.arrays())
    length = max(sizes[place], 1) if place is not None and is_axis else 1
    return _Growth(slopes, [size - slope * length for size, slope in zip(sizes, slopes, strict=True)], place)


def _trace_settings() -> tuple[Any, ...]:
    """The settings that change what a trace records."""
    names = ("jax_default_matmul_precision", "jax_enable_x64", "jax_default_device", "jax_numpy_dtype_promotion")
    return _AUTOCAST.value, *(getattr(jax.config, name) for name in names)


class _Outcome:
    """What a traced call returned and what it changed, in a form that can be applied to a later call's objects."""

    def __init__(self, before: _Snapshot, result: Any) -> None:
        changed = before.changed()
        self._forms = {index: form for index, (form, _) in changed.items()}
        known = {id(value): ("object", index) for index, value in enumerate(before.objects)}
        known |= {id(leaf): ("leaf", index) for index, leaf in enumerate(before.leaves) if type(leaf) is not int}
        after = _Snapshot((result, *(list(children) for _, children in changed.values())), known)
        if after.unseen:
            raise _Uncompilable(f"it makes a {type(after.unseen[0]).__name__}, which cannot be copied")
        self._structure = after.structure
        self._origins: list[tuple[str, Any]] = []
        self.arrays: list[Any] = []
        for leaf in after.leaves:
            if type(leaf) is not _Unseen and (type(leaf) is int or jax.export.is_symbolic_dim(leaf)):
                self._origins.append(("size", leaf))
            elif id(leaf) in known:
                self._origins.append(known[id(leaf)])
            else:
                self._origins.append(("output", len(self.arrays)))
                self.arrays.append(leaf)

    def apply(self, call: _Snapshot, outputs: Sequence[jax.Array], length: int) -> Any:
        """Make the same changes to the objects of `call`, and return its result."""
        places: dict[str, Sequence[Any]] = {"object": call.objects, "leaf": call.leaves, "output": outputs}
        leaves = [int(_size_at(key, length)) if kind == "size" else places[kind][key] for kind, key in self._origins]
        result, *children = self._structure.build(leaves)
        for (index, form), new in zip(self._forms.items(), children, strict=True):
            _refill(call.objects[index], form, new)
        return result


class _Run(NamedTuple):
    """What a compiled program gives."""

    outputs: list[jax.Array]
    is_irregular: Any  # Whether an output holds NaN or an index was out of range.
    cache: list[jax.Array]
    is_exact: Any


class _Program:
    """The trace of `call`, a snapshot of `(args, kwargs, function)`. It is made on a copy, and so changes nothing."""

    def __init__(self, call: _Snapshot, growth: _Growth, may_cache: bool) -> None:
        self._nodes, self._growth, self._settings = call.structure.nodes, growth, _trace_settings()
        self._length = _Length(growth.length_of(call.sizes()))
        self._surroundings = _Surroundings()
        self._compiled: dict[tuple[int, int | None], tuple[Callable[..., _Run], Any]] = {}
        self.single_rows = 0  # How many positions of prompts all loops together have computed one at a time.
        sizes = iter(growth.sizes_at(self._length.symbol))
        leaves, shapes = [], []
        for leaf in call.leaves:
            if _is_array_leaf(leaf):
                shape = [next(sizes) for _ in leaf.shape]
                shapes.append(jax.ShapeDtypeStruct(shape, leaf.dtype, weak_type=jax.typeof(leaf).weak_type))
            leaves.append(next(sizes) if type(leaf) is int else leaf)
        with self._length.comparable():
            closed = jax.make_jaxpr(functools.partial(self._trace, call, leaves))(*shapes)
        if closed.effects:
            raise _Uncompilable("it calls back into Python")
        self.steps = _Steps(closed)
        # This ends once an old position is seen to depend on a new one.
        self.may_cache = may_cache and _gains_from_cache(self.steps.steps)
        self._integers = {str(step.params["dim"]) for step in self.steps.steps if step.name == "dim_as_value"}

    def _trace(self, call: _Snapshot, leaves: list[Any], *tracers: jax.Array) -> list[Any]:
        arrays, unseen = iter(tracers), set(map(id, call.unseen))
        leaves = [next(arrays) if _is_array_leaf(leaf) else leaf for leaf in leaves]
        leaves = [_Unseen(leaf) if id(leaf) in unseen else leaf for leaf in leaves]
        args, kwargs, function = roots = call.structure.build(leaves)
        copy = _Snapshot(roots)
        if copy.structure.nodes != self._nodes:
            raise _Uncompilable("its objects refer to each other in a way that cannot be copied")
        exempt = {self._length.method("", bool).__code__, _attribute_of_size.__code__}
        held = [*copy.objects, *copy.constants]  # A class or a module may serve as a configuration.
        result = self._surroundings.run(functools.partial(function, *args, **kwargs), held, exempt)
        self.outcome = _Outcome(copy, result)
        outputs, self.outcome.arrays = self.outcome.arrays, []
        return outputs

    def length_of(self, call: _Snapshot) -> int:
        return self._growth.length_of(call.sizes())

    def holds_for(self, call: _Snapshot) -> bool:
        """Whether tracing this call would record the same steps."""
        if call.structure.nodes != self._nodes or _trace_settings() != self._settings:
            return False
        sizes = call.sizes()
        length = self._growth.length_of(sizes)
        is_same = sizes == self._growth.sizes_at(length) and self._length.allows(length)
        return is_same and self._surroundings.are_unchanged()

    def overflows_at(self, length: int) -> bool:
        """Whether its 32-bit arithmetic on Python's integers would differ from Python's."""
        with np.errstate(over="ignore"):
            return any(_size_at(text, length) != _size_at(text, np.int32(length)) for text in self._integers)

    def padded_inputs(self, arrays: Sequence[jax.Array], capacity: int) -> list[Any]:
        slots = zip(arrays, self.steps.inputs, strict=True)
        padded = [
            _with_shape(array, _room(slot.shape, capacity)) if slot.growing_axes else array for array, slot in slots
        ]
        return [*padded, *self.steps.constants.values()]

    def true_outputs(self, run: _Run, length: int) -> list[jax.Array]:
        slots = zip(run.outputs, self.steps.outputs, strict=True)
        return [_with_shape(array, [int(_size_at(size, length)) for size in slot.shape]) for array, slot in slots]

    def run_whole(self, inputs: list[Any], capacity: int, length: int) -> _Run:
        """Compute every position."""
        function, _ = self._compile(inputs, capacity, None)
        return function(inputs, [], np.int32(0), np.int32(length))

    def run_rows(self, inputs: list[Any], cache: list[Any], capacity: int, rows: range, width: int) -> _Run:
        """Compute at most `width` positions, given the cache of those before them. That cache is used up."""
        function, entries = self._compile(inputs, capacity, width)
        if cache:
            cache = [_with_shape(array, entry.shape) for array, entry in zip(cache, entries, strict=True)]
        else:
            cache = [_from_host(np.zeros(entry.shape, entry.dtype), inputs[0]) for entry in entries]
        return function(inputs, cache, np.int32(rows.start), np.int32(rows.stop))

    def _compile(self, inputs: list[Any], capacity: int, width: int | None) -> tuple[Callable[..., _Run], Any]:
        if (capacity, width) not in self._compiled:
            function, position = functools.partial(self._evaluate, capacity, width), np.int32(0)
            entries = jax.eval_shape(function, inputs, None, position, position).cache if width else []
            lowered = jax.jit(function, donate_argnums=1).lower(inputs, entries, position, position)
            self._compiled[capacity, width] = lowered.compile(), entries
        return self._compiled[capacity, width]

    def _evaluate(
        self, capacity: int, width: int | None, inputs: list[Any], cache: Any, start: jax.Array, length: jax.Array
    ) -> _Run:
        steps, padded = self.steps, _Padded(capacity, length)
        values = dict(zip([*steps.inputs, *steps.constants], inputs, strict=True)) | steps.literals
        new_rows = _NewRows(padded, start, width or capacity, cache)
        if width:
            values = {slot: _Rows(slot, True, value) for slot, value in values.items()}
        run: Any = new_rows.run if width else padded.run
        faults = [jnp.asarray(False)]

        def whole(slot: _Slot) -> Any:
            return new_rows.whole(values[slot]) if width else values[slot]

        for step in steps.steps:
            values.update(zip(step.outputs, run(step, [values[slot] for slot in step.inputs]), strict=True))
            if indices := _unchecked_indices(step):
                faults.append(padded.is_out_of_range(step, list(map(whole, indices))))
        faults += [whole(flag) == value for flag, value in steps.failed_checks().items()]  # An argmax would hide them.
        outputs = list(map(whole, steps.outputs))
        for output, slot in zip(outputs, steps.outputs, strict=True):
            if jnp.issubdtype(slot.dtype, jnp.inexact):
                faults.append(padded.masked(jnp.isnan(output), slot, slot.growing_axes).any())
        return _Run(outputs, jnp.stack(faults).any(), new_rows.cache, new_rows.is_exact())
