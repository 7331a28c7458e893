"""Following a kernel's branches, loops and copies over its whole grid, to learn which work each step does.

The walk computes only the kernel's integer scalars. It is vectorised: each scalar is an array with an entry per grid
step, and so is `times`, which says how often each step runs the code at hand. A step that skips a branch has 0 there.
The iterations of a long loop are vectorised too, as one more axis of the grid.

Only if steps pass scalars to each other through memory are they walked one by one.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.analysis.grid import ALL_STEPS, Grid
from maxagent.judge.worker.analysis.loop_carry import Carry, PartlyKnown
from maxagent.judge.worker.analysis.scalars import (
    UNKNOWN,
    Deferred,
    Frame,
    IntegerBuffer,
    Value,
    any_unknown,
    clamped,
    constant,
)
from maxagent.judge.worker.analysis.walk_plan import ACCESSES, COPIES, Plan, Stretch, plan_walk
from maxagent.judge.worker.jaxpr import jaxprs

UNKNOWN_TRIP_COUNT = "a loop whose length depends on data is counted once"

# A walk may visit this many jaxprs, which takes several seconds. A visit for many steps at once counts as more.
_MAX_VISITS = 200_000
_STEPS_PER_EXTRA_VISIT = 4096
_MAX_SERIAL_ITERATIONS = 32  # A loop of no more iterations is not worth vectorising.
_MAX_VECTOR_LENGTH = 2**17  # For all iterations of all steps together.

_COUNTERS = ("flops", "matrix_flops", "copies", "copied_bytes", "unoverlapped_flops", "stalls", "latencies")


class GridWalk:
    """The work that a kernel does. Each of the arrays has one entry per grid step.

    Branches and loop bodies are known by their place, which `rewrites.with_places` defines. The copies are the
    kernel's own DMAs, and not those of Pallas's pipeline.
    """

    def __init__(self, grid: Grid) -> None:
        zeros = functools.partial(np.zeros, grid.steps)
        self.grid = grid
        self.runs: dict[str, np.ndarray] = collections.defaultdict(zeros)  # How often each body runs.
        self.skipped: set[str] = set()  # The bodies that some step reaches and does not enter.
        self.unrolled: dict[str, int] = {}  # The unroll factor of each loop's body.
        self.flops = zeros()
        self.matrix_flops = zeros()
        self.copies = zeros()
        self.copied_bytes = zeros()
        self.unoverlapped_flops = zeros()  # Arithmetic that is done while no copy is in flight.
        self.stalls = zeros()  # Waits that leave no copy in flight.
        self.latencies = zeros()  # The latencies of the other waits. Copies that are in flight together share one.
        self.in_flight = zeros()  # Bytes that were started and not yet awaited.
        self.blind_spots: set[str] = set()  # What could not be followed, in words for the user.


def walk_grid(body: Jaxpr, grid: Grid, contents: Sequence[np.ndarray | None]) -> GridWalk:
    """Walk a kernel's body. `contents` are those of its leading references, where they are known."""
    walker = _Walker(grid)
    walker.walk_kernel(body, contents)

    # A buffer that is both written and read may pass values between steps. Following it may reveal more such buffers.
    while newly_volatile := walker.buffers_written_and_read() - walker.volatile:
        walker = _Walker(grid, volatile=walker.volatile | newly_volatile)
        walker.walk_kernel(body, contents)

    left_in_flight = walker.walk.in_flight
    if left_in_flight.any() and not walker.volatile:  # One step starts a copy that the next awaits.
        walker = _Walker(grid, in_flight=left_in_flight.cumsum() - left_in_flight)
        walker.walk_kernel(body, contents)
    return walker.walk


@dataclass(frozen=True)
class _While:
    """A `while` that the walk has reached. `place` is that of its body."""

    cond: Jaxpr
    body: Jaxpr
    operands: jaxprs.WhileOperands[Deferred]
    place: str


class _Walker:
    """Makes one pass over a kernel, and fills in `walk`.

    `volatile` names the buffers whose writes it follows. If there are any, it takes the steps one by one. `in_flight`
    is how many bytes are in flight when each step begins.
    """

    def __init__(self, grid: Grid, volatile: frozenset[str] = frozenset(), in_flight: np.ndarray | None = None) -> None:
        self.walk = GridWalk(grid)
        if in_flight is not None:
            self.walk.in_flight = in_flight.copy()
        self.volatile = volatile
        self._grid = grid
        self._steps = ALL_STEPS  # Those that are being walked now.
        self._buffers: list[IntegerBuffer] = []
        self._written_buffers: set[str] = set()
        self._uncertain_depth = 0  # How many of the enclosing bodies may or may not run.
        self._visits_left = float(_MAX_VISITS)
        self._serial_loops: set[str] = set()  # Those that were once found short, or too intricate to vectorise.
        self._plans: dict[str, Plan] = {}

    def walk_kernel(self, body: Jaxpr, contents: Sequence[np.ndarray | None]) -> None:
        arguments = []
        for index, reference in enumerate([*body.constvars, *body.invars]):
            values = contents[index] if index < len(contents) else None
            arguments.append(self._new_buffer(str(index), reference, values))
        with np.errstate(all="ignore"):
            if self.volatile:
                self._walk_step_by_step(body, arguments)
            else:
                self._visit(body, arguments, "", np.ones(self._grid.steps))

    def buffers_written_and_read(self) -> set[str]:
        return self._written_buffers & {buffer.name for buffer in self._buffers if buffer.was_read}

    def _walk_step_by_step(self, body: Jaxpr, arguments: list[Deferred]) -> None:
        in_flight = self.walk.in_flight
        for step in range(self._grid.steps):
            self._steps = slice(step, step + 1)
            in_flight[step] = in_flight[step - 1] if step else 0
            if self._must_give_up():
                break
            self._visit(body, arguments, "", np.ones(1))

    def _must_give_up(self) -> bool:
        """Whether the walk has taken too long. If so, that is noted as a blind spot."""
        if self._visits_left >= 0:
            return False
        self.walk.blind_spots.add("the kernel takes too many turns to follow to its end")
        return True

    # Straight code

    def _visit(self, jaxpr: Jaxpr, arguments: Sequence[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        """Count the work of a jaxpr that each step runs `times` times, and return its results."""
        self._visits_left -= 1 + len(times) / _STEPS_PER_EXTRA_VISIT
        frame = self._new_frame(jaxpr, arguments)
        if place not in self._plans:
            self._plans[place] = plan_walk(frame)
        for item in self._plans[place]:
            if isinstance(item, Stretch):
                self._count(item, times)
            else:
                results = self._follow(item.equation, frame, f"{place}/{item.index}", times)
                frame.define(item.equation.outvars, results)
        return frame.deferred(jaxpr.outvars)

    def _new_frame(self, jaxpr: Jaxpr, arguments: Sequence[Deferred]) -> Frame:
        return Frame(jaxpr, arguments, functools.partial(self._grid.answer, steps=self._steps))

    def _count(self, stretch: Stretch, times: np.ndarray) -> None:
        walk, steps = self.walk, self._steps
        if stretch.copies:
            walk.copies[steps] += times * stretch.copies
            walk.copied_bytes[steps] += times * stretch.started_bytes
            walk.in_flight[steps] += times * stretch.started_bytes
        if np.any(stretch.awaited_bytes):
            walk.in_flight[steps] -= times * stretch.awaited_bytes
            still_in_flight = walk.in_flight[steps]
            share_of_latency = stretch.awaited_bytes / np.maximum(still_in_flight + stretch.awaited_bytes, 1)
            walk.latencies[steps] += np.where(still_in_flight > 0, times * share_of_latency, 0)
            walk.stalls[steps] += np.where(still_in_flight <= 0, times, 0)
        if stretch.flops:
            flops = times * stretch.flops
            walk.flops[steps] += flops
            walk.matrix_flops[steps] += times * stretch.matrix_flops
            walk.unoverlapped_flops[steps] += np.where(walk.in_flight[steps] <= 0, flops, 0)

    def _follow(self, equation: JaxprEqn, frame: Frame, place: str, times: np.ndarray) -> list[Deferred]:
        """Follow an equation that the plan could not reduce to a count, and return its results."""
        name = equation.primitive.name
        if name == "get":
            return [constant(frame.read(equation))]  # It is read at once, before a later write changes it.
        if name in ACCESSES:
            self._write(equation, frame)
            return [UNKNOWN]
        if name in COPIES:
            self._copy(equation, frame, times)
            return []
        operands = frame.deferred(equation.invars)
        if name == "cond":
            return self._cond(equation, operands, place, times)
        if name == "scan":
            return self._scan(equation, operands, place, times)
        if name == "while":
            return self._while(equation, operands, place, times)

        body = jaxprs.inner_jaxprs(equation)[0]
        if name == "run_scoped":
            for index, scratch in enumerate(body.invars):
                operands.append(self._new_buffer(f"{place}:{index}", scratch, None))
        elif name not in (*jaxprs.CALLS, "run_state"):
            self.walk.blind_spots.add(f"the body of a {name} is counted once")
            operands = []
        return self._visit(body, operands, f"{place}.0", times)

    # Memory

    def _new_buffer(self, name: str, reference: Any, values: np.ndarray | None) -> Deferred:
        """Return the value that stands for a reference: a buffer if it holds integers, and else an unknown."""
        if not jaxprs.is_reference(reference) or not jaxprs.is_integral(reference):
            return UNKNOWN
        aval = reference.aval
        if name not in self.volatile:
            buffer = IntegerBuffer(name, values, is_volatile=False)
        elif "smem" in str(aval.memory_space).lower():
            is_known = np.full(aval.shape, values is not None)
            values = np.zeros(aval.shape, aval.dtype) if values is None else values.copy()
            buffer = IntegerBuffer(name, values, is_volatile=True, is_known=is_known)
        else:  # Only writes to scalar memory are followed.
            buffer = IntegerBuffer(name, None, is_volatile=True)
        self._buffers.append(buffer)
        return constant(buffer)

    def _write(self, store: JaxprEqn, frame: Frame) -> None:
        buffer = frame.value(store.invars[0])
        self._written_buffers.add(buffer.name)
        if not buffer.is_volatile or buffer.values is None:
            return
        index = frame.element_index(store, buffer.values.shape)
        value = frame.value(store.invars[1])
        if index is None:
            buffer.is_known[...] = False
            return
        element = tuple(position.item() for position in index)
        if value is None or self._uncertain_depth:
            buffer.is_known[element] = False
        elif store.primitive.name == "addupdate":
            buffer.values[element] += value.item()
        else:
            buffer.values[element] = value.item()
            buffer.is_known[element] = True

    def _copy(self, copy: JaxprEqn, frame: Frame, times: np.ndarray) -> None:
        size = work.copied_bytes(copy, frame.value)
        if size is None:
            self.walk.blind_spots.add("a copy whose size depends on data is not counted")
            size = 0
        if copy.primitive.name == "dma_start" and (buffer := frame.value(work.copy_destination(copy))):
            self._written_buffers.add(buffer.name)
            buffer.values = None
        self._count(Stretch.of_copy(copy, size), times)

    # Branches

    def _record_runs(self, place: str, reached: np.ndarray, runs: np.ndarray) -> None:
        """Record that each step came to a body `reached` times, and ran it `runs` times."""
        self.walk.runs[place][self._steps] += runs
        if place not in self.walk.skipped and (reached > runs).any():
            self.walk.skipped.add(place)

    @contextlib.contextmanager
    def _uncertain(self) -> Iterator[None]:
        """Mark code that may or may not run, so that whatever it writes becomes unknown."""
        self._uncertain_depth += 1
        try:
            yield
        finally:
            self._uncertain_depth -= 1

    def _cond(self, cond: JaxprEqn, operands: list[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        selector, arguments = operands[0](), operands[1:]
        branches = jaxprs.inner_jaxprs(cond)
        masks: list[np.ndarray] = []  # For each branch that some step takes, which steps do.
        results: list[list[Deferred]] = []

        def take(number: int, runs: np.ndarray) -> None:
            self._record_runs(f"{place}.{number}", times, runs)
            if runs.any():
                masks.append(runs > 0)
                results.append(self._visit(branches[number], arguments, f"{place}.{number}", runs))

        if selector is None:
            # Every branch is charged as if always taken, so that hiding work behind unknown data gains nothing.
            with self._uncertain():
                for number in range(len(branches)):
                    take(number, times)
        else:
            chosen = clamped(selector, len(branches))
            for number in range(len(branches)):
                take(number, np.where(chosen == number, times, 0))

        def merged(output: int) -> Value:
            values = [branch_results[output]() for branch_results in results]
            if selector is None or any_unknown(values):
                return None
            return np.select(masks, values, values[0])

        return [functools.partial(merged, output) for output in range(len(cond.outvars))]

    # Loops

    def _scan(self, scan: JaxprEqn, operands: list[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        length, body = scan.params["length"], jaxprs.opened(scan.params["jaxpr"])
        body_place = f"{place}.0"
        consts, state, _ = jaxprs.split_scan(scan, operands)
        unknown_results = [UNKNOWN] * len(scan.outvars)
        self.walk.unrolled[body_place] = work.unroll_factor(scan)
        self._record_runs(body_place, times, times * length)

        if not self.volatile and _does_the_same_work_each_time(body):
            self._visit(body, consts, body_place, times * length)
            return unknown_results

        carry = Carry(body, consts, state, self._grid.answer)
        if self._should_vectorise(length, carry):
            with contextlib.suppress(PartlyKnown):
                return self._vectorised_loop(carry, body_place, times, np.full(len(times), length))

        for _ in range(length):
            if self._must_give_up():
                return unknown_results
            results = self._visit(body, consts + state, body_place, times)
            state = [constant(result()) for result in results[: len(state)]]
        return state

    def _while(self, equation: JaxprEqn, operands: list[Deferred], place: str, times: np.ndarray) -> list[Deferred]:
        cond, body = jaxprs.opened(equation.params["cond_jaxpr"]), jaxprs.opened(equation.params["body_jaxpr"])
        body_place = f"{place}.{jaxprs.inner_jaxprs(equation).index(body)}"
        loop = _While(cond, body, jaxprs.split_while(equation, operands), body_place)
        if loop.place not in self._serial_loops and self._max_vectorised_iterations():
            results = self._vectorised_while(loop, times)
            if results is not None:
                return results
            self._serial_loops.add(loop.place)
        return self._serial_while(loop, times)

    def _vectorised_while(self, loop: _While, times: np.ndarray) -> list[Deferred] | None:
        """Walk all iterations at once, or return None if that is impossible or not worth it."""
        carry = Carry(loop.body, loop.operands.body_consts, loop.operands.carry, self._grid.answer)
        limit = self._max_vectorised_iterations()
        trip_counts = carry.trip_counts(loop.cond, loop.operands.cond_consts, times > 0, limit)
        if trip_counts is None or not self._should_vectorise(int(trip_counts.max()), carry):
            return None
        try:
            results = self._vectorised_loop(carry, loop.place, times, trip_counts)
        except PartlyKnown:
            return None
        self._record_runs(loop.place, times, times * trip_counts)
        return results

    def _serial_while(self, loop: _While, times: np.ndarray) -> list[Deferred]:
        """Walk one iteration after another, until every step has left the loop."""
        cond_consts, body_consts, initial = loop.operands
        carried = [value() for value in initial]
        active = times  # It becomes 0 for the steps that have left the loop.
        runs = np.zeros_like(times)
        while not self._must_give_up():
            state = [constant(value) for value in carried]
            continues = self._new_frame(loop.cond, cond_consts + state).value(loop.cond.outvars[0])
            if continues is None:
                self.walk.blind_spots.add(UNKNOWN_TRIP_COUNT)
                with self._uncertain():
                    self._visit(loop.body, body_consts, loop.place, active)
                runs = runs + active
                carried = [None] * len(carried)
                break
            active = np.where(continues, active, 0)
            if not active.any():
                break
            runs = runs + active
            results = [result() for result in self._visit(loop.body, body_consts + state, loop.place, active)]
            carried = [_select(active > 0, new, old) for new, old in zip(results, carried, strict=True)]
        self._record_runs(loop.place, times, runs)
        return [constant(value) for value in carried]

    def _should_vectorise(self, iterations: int, carry: Carry) -> bool:
        return _MAX_SERIAL_ITERATIONS < iterations <= self._max_vectorised_iterations() and carry.is_plain()

    def _max_vectorised_iterations(self) -> int:
        if self.volatile or self._visits_left < 0:
            return 0
        return _MAX_VECTOR_LENGTH // self._grid.steps

    def _vectorised_loop(self, carry: Carry, place: str, times: np.ndarray, trip_counts: np.ndarray) -> list[Deferred]:
        """Walk a loop's body over a grid that has its iterations as one more axis, and return the loop's results."""
        steps, iterations = self._grid.steps, int(trip_counts.max())
        inner_grid = Grid((*self._grid.sizes, iterations), self._grid.names, self._grid.hidden_axes)
        is_made = np.arange(iterations) < trip_counts[:, None]
        inner_times = np.where(is_made, times[:, None], 0).ravel()
        arguments = carry.arguments(steps, iterations)
        self._visits_left -= iterations  # The carry is still computed one iteration after another.

        def walk_body(in_flight: np.ndarray | None) -> GridWalk:
            inner = _Walker(inner_grid, self.volatile, in_flight)
            inner.walk.unrolled = self.walk.unrolled
            inner._buffers = self._buffers
            inner._written_buffers = self._written_buffers
            inner._visits_left = self._visits_left
            inner._visit(carry.body, arguments, place, inner_times)
            self._visits_left = inner._visits_left
            return inner.walk

        # A first pass learns what each iteration leaves in flight, so that the second knows what each one finds.
        left = walk_body(None).in_flight.reshape(steps, iterations)
        found = self.walk.in_flight[:, None] + left.cumsum(axis=1) - left
        _add_iterations(self.walk, walk_body(found.ravel()))
        self.walk.in_flight += left.sum(axis=1)
        return carry.results(trip_counts)


def _add_iterations(walk: GridWalk, loop: GridWalk) -> None:
    """Add to each step of `walk` the work of its iterations, which are the last axis of the grid of `loop`."""

    def per_step(counts: np.ndarray) -> np.ndarray:
        return counts.reshape(walk.grid.steps, -1).sum(axis=1)

    for counter in _COUNTERS:
        getattr(walk, counter)[:] += per_step(getattr(loop, counter))
    for place, runs in loop.runs.items():
        walk.runs[place] += per_step(runs)
    walk.skipped |= loop.skipped
    walk.blind_spots |= loop.blind_spots


def _select(mask: np.ndarray, new: Value, old: Value) -> Value:
    return None if new is None or old is None else np.where(mask, new, old)


def _does_the_same_work_each_time(body: Jaxpr) -> bool:
    """Whether a loop's body starts no copy, and holds no branch, loop or scope."""
    for equation in body.eqns:
        inner = jaxprs.inner_jaxprs(equation)
        if equation.primitive.name in jaxprs.CALLS:
            if not _does_the_same_work_each_time(inner[0]):
                return False
        elif inner or equation.primitive.name == "dma_start":
            return False
    return True
