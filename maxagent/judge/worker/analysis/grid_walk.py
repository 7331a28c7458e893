"""Following a kernel's branches, loops and copies over its whole grid, to learn which work each step does.

All steps are walked at once, as the lanes of arrays, unless they pass scalars to each other through memory. So are the
turns of a long loop.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.analysis import loop_carry, work
from maxagent.judge.worker.analysis.scalars import Deferred, Frame, Memory, Value, clamped, constant, is_whole_scalar
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.jaxprs import CALLS, inner_jaxprs, is_integral, is_reference, opened

_MOST_RUNS = 200_000  # Of jaxprs, in one walk: several seconds.
_LANES_PER_RUN = 4096
_MAX_SERIAL_ITERATIONS = 32  # Up to this many are walked one by one.
_MOST_LANES = 2**17  # For all turns of all steps.
_COUNTERS = ("flops", "matrix_flops", "copies", "copied_bytes", "unoverlapped_flops", "stalls", "latencies")
_WRITES = ("swap", "addupdate")


@dataclass(frozen=True)
class Grid:
    """Steps are in the order in which a TPU runs them: the last axis fastest."""

    sizes: tuple[int, ...]
    names: tuple[Any, ...] = ()
    hidden_axes: tuple[int, ...] = ()  # Those that `vmap` added, which `program_id` does not count.

    @property
    def steps(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def coordinates(self) -> list[np.ndarray]:
        return [axis.ravel() for axis in np.indices(self.sizes, np.int32)]

    def answer(self, equation: JaxprEqn, lanes: slice = slice(None)) -> Value:
        if equation.primitive.name == "axis_index":
            name = equation.params["axis_name"]
            return self.coordinates[self.names.index(name)][lanes] if name in self.names else None
        axis = [axis for axis in range(len(self.sizes)) if axis not in self.hidden_axes][equation.params["axis"]]
        if equation.primitive.name == "program_id":
            return self.coordinates[axis][lanes]
        return np.asarray(self.sizes[axis], np.int32)


@dataclass
class _Straight:
    """A stretch of equations that need no evaluation, only counting."""

    flops: float = 0
    matrix_flops: float = 0
    copies: int = 0
    started_bytes: int = 0
    awaited_bytes: int = 0


class GridWalk:
    """Its arrays have one entry per grid step. `runs` counts each branch and loop body, by `rewrites.with_places`."""

    def __init__(self, grid: Grid, volatile: frozenset[str], in_flight: np.ndarray | None = None) -> None:
        self.grid = grid
        zeros = functools.partial(np.zeros, grid.steps)
        self.runs: dict[str, np.ndarray] = collections.defaultdict(zeros)
        self.skipped: set[str] = set()  # Bodies that some step reaches and does not enter.
        self.unrolled: dict[str, int] = {}
        self.flops, self.matrix_flops, self.copies, self.copied_bytes = zeros(), zeros(), zeros(), zeros()
        self.unoverlapped_flops = zeros()  # Done while none of the kernel's own copies is under way.
        self.stalls = zeros()  # Waits that leave no copy under way.
        self.latencies = zeros()  # Of the other waits. Copies that are under way together share one.
        self.in_flight = zeros() if in_flight is None else in_flight.copy()
        self.blind_spots: set[str] = set()
        self._volatile = volatile
        self._written: set[str] = set()
        self._memories: list[Memory] = []
        self._lanes = slice(None)
        self._doubt = 0  # How many of the enclosing branches may or may not be taken.
        self._budget = float(_MOST_RUNS)
        self._stepwise: set[str] = set()  # Loops that were once found short, or too intricate for lanes.
        self._plans: dict[Any, list[Any]] = {}

    @classmethod
    def of(cls, body: Jaxpr, grid: Grid, contents: Sequence[np.ndarray | None]) -> "GridWalk":
        """`contents` are those of the body's leading references, where they are known."""
        walk = cls(grid, frozenset())._walk(body, contents)
        while (shared := walk._written & {one.name for one in walk._memories if one.was_read}) - walk._volatile:
            walk = cls(grid, walk._volatile | shared)._walk(body, contents)
        if walk.in_flight.any() and not walk._volatile:  # One step starts what the next awaits.
            walk = cls(grid, frozenset(), walk.in_flight.cumsum() - walk.in_flight)._walk(body, contents)
        return walk

    def _walk(self, body: Jaxpr, contents: Sequence[np.ndarray | None]) -> "GridWalk":
        references = [*body.constvars, *body.invars]
        padded = [*contents, *[None] * len(references)]
        arguments = [self._memory(str(index), one, padded[index]) for index, one in enumerate(references)]
        with np.errstate(all="ignore"):
            if not self._volatile:
                self._run(body, arguments, "", np.ones(self.grid.steps))
            for step in range(self.grid.steps if self._volatile else 0):
                self._lanes = slice(step, step + 1)
                self.in_flight[step] = self.in_flight[step - 1] if step else 0
                if not self._can_go_on():
                    break
                self._run(body, arguments, "", np.ones(1))
        return self

    def _memory(self, name: str, reference: Any, values: np.ndarray | None) -> Deferred:
        if not is_reference(reference) or not is_integral(reference):
            return constant(None)
        is_volatile, is_set = name in self._volatile, None
        if is_volatile and "smem" in str(reference.aval.memory_space).lower():
            is_set = np.full(reference.aval.shape, values is not None)
            values = np.zeros(reference.aval.shape, reference.aval.dtype) if values is None else values.copy()
        elif is_volatile:
            values = None
        self._memories.append(Memory(name, values, is_volatile, is_set=is_set))
        return constant(self._memories[-1])

    def _can_go_on(self) -> bool:
        if self._budget < 0:
            self.blind_spots.add("the kernel takes too many turns to follow to its end")
        return self._budget >= 0

    def _frame(self, jaxpr: Jaxpr, arguments: Sequence[Deferred]) -> Frame:
        return Frame(jaxpr, arguments, functools.partial(self.grid.answer, lanes=self._lanes))

    def _run(self, jaxpr: Jaxpr, arguments: Sequence[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        self._budget -= 1 + len(times) / _LANES_PER_RUN
        frame = self._frame(jaxpr, arguments)
        if place not in self._plans:
            self._plans[place] = self._plan(frame)
        for item in self._plans[place]:
            if isinstance(item, _Straight):
                self._count(item, times)
            else:
                index, equation = item
                frame.define(equation.outvars, self._apply(equation, frame, f"{place}/{index}", times))
        return frame.deferred(jaxpr.outvars)

    def _plan(self, frame: Frame) -> list[Any]:
        plan: list[Any] = []
        for index, equation in enumerate(frame.jaxpr.eqns):
            straight = self._as_straight(equation, frame)
            last = plan[-1] if plan else None
            if straight is None:
                plan.append((index, equation))
            elif isinstance(last, _Straight) and _can_join(last, straight):
                plan[-1] = _Straight(**{name: total + getattr(straight, name) for name, total in vars(last).items()})
            else:
                plan.append(straight)
        return plan

    def _as_straight(self, equation: JaxprEqn, frame: Frame) -> _Straight | None:
        name = equation.primitive.name
        if name in ("dma_start", "dma_wait"):
            size = work.copied_bytes(equation, lambda _: None)
            is_plain = size is not None and frame.value(work.copy_destination(equation)) is None
            return _copy(name, size) if is_plain else None
        if name == "get" or name in _WRITES:
            memory = frame.value(equation.invars[0])
            return None if memory and (memory.is_volatile or name != "get") else _Straight()
        if inner := inner_jaxprs(equation):
            if name not in CALLS or any(map(is_reference, equation.invars)):
                return None
            parts = [self._as_straight(one, self._frame(inner[0], ())) for one in inner[0].eqns]
            if any(part is None for part in parts):
                return None
            return _Straight(sum(one.flops for one in parts if one), sum(one.matrix_flops for one in parts if one))
        is_scalar = all(map(is_whole_scalar, equation.outvars)) and equation.outvars
        return _Straight() if is_scalar else _Straight(work.flops(equation), work.matrix_flops(equation))

    def _count(self, straight: _Straight, times: np.ndarray) -> None:
        lanes = self._lanes
        if straight.copies:
            self.copies[lanes] += times * straight.copies
            self.copied_bytes[lanes] += times * straight.started_bytes
            self.in_flight[lanes] += times * straight.started_bytes
        if np.any(straight.awaited_bytes):
            self.in_flight[lanes] -= times * straight.awaited_bytes
            others = self.in_flight[lanes]
            share = straight.awaited_bytes / np.maximum(others + straight.awaited_bytes, 1)
            self.latencies[lanes] += times * share * (others > 0)
            self.stalls[lanes] += times * (self.in_flight[lanes] <= 0)
        if straight.flops:
            self.flops[lanes] += times * straight.flops
            self.matrix_flops[lanes] += times * straight.matrix_flops
            self.unoverlapped_flops[lanes] += times * straight.flops * (self.in_flight[lanes] <= 0)

    def _apply(self, equation: JaxprEqn, frame: Frame, place: str, times: np.ndarray) -> list[Deferred]:
        name, operands = equation.primitive.name, frame.deferred(equation.invars)
        if name == "get" or name in _WRITES:
            return self._access(equation, frame)
        if name in ("dma_start", "dma_wait"):
            size = work.copied_bytes(equation, frame.value)
            if size is None:
                self.blind_spots.add("a copy whose size depends on data is not counted")
            if name == "dma_start" and (memory := frame.value(work.copy_destination(equation))):
                self._written.add(memory.name)
                memory.values = None
            self._count(_copy(name, 0 if size is None else size), times)
            return []
        if name == "cond":
            return self._branch(equation, operands, place, times)
        if name == "scan":
            return self._scan(equation, operands, place, times)
        if name == "while":
            return self._while(equation, operands, place, times)
        body = inner_jaxprs(equation)[0]
        if name == "run_scoped":
            operands += [self._memory(f"{place}:{index}", one, None) for index, one in enumerate(body.invars)]
        elif name not in CALLS and name != "run_state":
            self.blind_spots.add(f"the body of a {name} is counted once")
            operands = []
        return self._run(body, operands, f"{place}.0", times)

    def _access(self, equation: JaxprEqn, frame: Frame) -> list[Deferred]:
        name, memory = equation.primitive.name, frame.value(equation.invars[0])
        if name == "get":
            return [constant(frame.read(equation))]
        self._written.add(memory.name)
        if memory.is_volatile and memory.values is not None:
            index, value = frame.index(equation, memory.values.shape), frame.value(equation.invars[1])
            element = ... if index is None else tuple(part.item() for part in index)
            if index is None or value is None or self._doubt:
                memory.is_set[element] = False
            elif name == "addupdate":
                memory.values[element] += value.item()
            else:
                memory.values[element], memory.is_set[element] = value.item(), True
        return [constant(None)]

    def _enter(self, place: str, reached: np.ndarray, times: np.ndarray) -> None:
        self.runs[place][self._lanes] += times
        if place not in self.skipped and (reached > times).any():
            self.skipped.add(place)

    def _branch(self, equation: JaxprEqn, operands: list[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        which, branches = operands[0](), inner_jaxprs(equation)
        results: list[tuple[Any, list[Deferred]]] = []
        self._doubt += which is None
        for number, branch in enumerate(branches):
            # A branch on unknown data is charged as if always taken, so that hiding work behind one gains nothing.
            taken = times if which is None else times * (clamped(which, len(branches)) == number)
            self._enter(f"{place}.{number}", times, taken)
            if taken.any():
                results.append((taken > 0, self._run(branch, operands[1:], f"{place}.{number}", taken)))
        self._doubt -= which is None

        def merged(output: int) -> Value:
            values = [outputs[output]() for _, outputs in results]
            if which is None or any(value is None for value in values):
                return None
            return np.select([lanes for lanes, _ in results], values, values[0])

        return [functools.partial(merged, output) for output in range(len(equation.outvars))]

    def _scan(self, equation: JaxprEqn, operands: list[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        length, body, place = equation.params["length"], opened(equation.params["jaxpr"]), f"{place}.0"
        fixed, carries = jaxprs.scan_arity(equation)
        self.unrolled[place] = work.unroll_factor(equation)
        self._enter(place, times, times * length)
        is_plain = not any(one.primitive.name == "dma_start" or inner_jaxprs(one) for one in _outside_calls(body))
        if is_plain and not self._volatile:  # Every turn does the same.
            self._run(body, operands[:fixed], place, times * length)
            return [constant(None)] * len(equation.outvars)
        carried = operands[fixed : fixed + carries]
        carry = loop_carry.Carry(body, operands[:fixed], carried, self.grid.answer)
        if self._suits_lanes(length, carry):
            with contextlib.suppress(loop_carry.PartlyKnown):
                return self._all_turns(carry, place, times, np.full(len(times), length))
        for _ in range(length):
            if not self._can_go_on():
                return [constant(None)] * len(equation.outvars)
            carried = [constant(one()) for one in self._run(body, operands[:fixed] + carried, place, times)[:carries]]
        return carried

    def _while(self, equation: JaxprEqn, operands: list[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        params = equation.params
        test, body = opened(params["cond_jaxpr"]), opened(params["body_jaxpr"])
        place = f"{place}.{inner_jaxprs(equation).index(body)}"
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = loop_carry.Carry(body, operands[tested:fixed], operands[fixed:], self.grid.answer)
        if place not in self._stepwise and self._most_turns():
            lengths = carry.trip_counts(test, operands[:tested], times > 0, self._most_turns())
            if lengths is not None and self._suits_lanes(int(lengths.max()), carry):
                with contextlib.suppress(loop_carry.PartlyKnown):
                    outcome = self._all_turns(carry, place, times, lengths)
                    self._enter(place, times, times * lengths)
                    return outcome
            self._stepwise.add(place)
        carried, active, turns = [one() for one in operands[fixed:]], times, np.zeros_like(times)
        while self._can_go_on():
            state = [constant(value) for value in carried]
            goes_on = self._frame(test, operands[:tested] + state).value(test.outvars[0])
            if goes_on is None:
                self.blind_spots.add("a loop whose length depends on data is counted once")
                self._doubt += 1
                self._run(body, operands[tested:fixed], place, active)
                self._doubt -= 1
                turns, carried = turns + active, [None] * len(carried)
                break
            if not (active := active * goes_on).any():
                break
            turns = turns + active
            results = [one() for one in self._run(body, operands[tested:fixed] + state, place, active)]
            carried = [
                None if new is None or old is None else np.where(active > 0, new, old)
                for new, old in zip(results, carried, strict=True)
            ]
        self._enter(place, times, turns)
        return [constant(value) for value in carried]

    def _suits_lanes(self, turns: int, carry: loop_carry.Carry) -> bool:
        return _MAX_SERIAL_ITERATIONS < turns <= self._most_turns() and carry.is_plain()

    def _most_turns(self) -> int:
        """That may be walked at once."""
        return 0 if self._volatile or self._budget < 0 else _MOST_LANES // self.grid.steps

    def _all_turns(self, carry: loop_carry.Carry, place: str, times: np.ndarray, lengths: np.ndarray) -> list[Deferred]:
        """Walk a loop's body over a grid that has its turns as one more axis. `lengths` are those at each step."""
        steps, turns = self.grid.steps, int(lengths.max())
        grid = Grid((*self.grid.sizes, turns), self.grid.names, self.grid.hidden_axes)
        taken = (times[:, None] * (np.arange(turns) < lengths[:, None])).ravel()
        arguments = carry.arguments(steps, turns)
        self._budget -= turns  # The carry is still computed turn by turn.

        def walked(in_flight: np.ndarray | None) -> "GridWalk":
            inner = GridWalk(grid, self._volatile, in_flight)
            inner.unrolled = self.unrolled
            inner._written, inner._memories, inner._budget = self._written, self._memories, self._budget
            inner._run(carry.body, arguments, place, taken)
            self._budget = inner._budget
            return inner

        # The first walk learns what each turn leaves under way for the next.
        added = walked(None).in_flight.reshape(steps, turns)
        inner = walked((self.in_flight[:, None] + added.cumsum(axis=1) - added).ravel())
        self.in_flight += added.sum(axis=1)
        self.skipped |= inner.skipped
        self.blind_spots |= inner.blind_spots
        for counter in _COUNTERS:
            getattr(self, counter)[:] += getattr(inner, counter).reshape(steps, turns).sum(axis=1)
        for body, runs in inner.runs.items():
            self.runs[body] += runs.reshape(steps, turns).sum(axis=1)
        return carry.results(lengths)


def _copy(name: str, size: Any) -> _Straight:
    return _Straight(copies=1, started_bytes=size) if name == "dma_start" else _Straight(awaited_bytes=size)


def _can_join(first: _Straight, second: _Straight) -> bool:
    """A stretch is counted as its starts, then its waits, then its arithmetic, so it must have that order."""
    if second.copies:
        return not first.awaited_bytes and not first.flops
    return not second.awaited_bytes or not first.flops


def _outside_calls(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Its equations, with plain calls opened up."""
    groups = (_outside_calls(inner_jaxprs(one)[0]) if one.primitive.name in CALLS else [one] for one in jaxpr.eqns)
    return [equation for group in groups for equation in group]
