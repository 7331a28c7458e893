"""The time of the operations that XLA compiles itself, at the same pace as a kernel's."""

import base64
import collections
import contextlib
import math
import re
from collections.abc import Sequence

import numpy as np

from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, ISSUE_RATE, TpuRates
from maxagent.judge.worker.analysis.hlo import FREE_OPCODES, Computation, Instruction, convolution_flops, parse_module
from maxagent.judge.worker.libtpu.schedule import Dumps, Schedule

_TRIFLE = 2**16  # Bytes. Bookkeeping on arrays this small, such as group sizes, cannot decide a ranking.
_SELECTIONS = ("slice", "dynamic-slice", "gather")
# What each device sends, in units of all but its own share of the whole array.
_COLLECTIVES = {"all-reduce": 2, "all-gather": 1, "all-to-all": 1, "ragged-all-to-all": 1, "reduce-scatter": 1}


class XlaModel:
    """Operations run one after another, and each takes the longest of its traffic, its products and its schedule."""

    def __init__(self, module: str, dumps: Dumps, pace: TpuRates, cores: int, skipped: Sequence[str]) -> None:
        """Instructions whose names start with one of `skipped` are kernels, which are estimated elsewhere."""
        self._computations, entry = parse_module(module)
        self._dumps, self._pace, self._cores, self._skipped = dumps, pace, cores, tuple(skipped)
        self._parts: dict[str, float] = collections.defaultdict(float, memory=0.0)
        self.blind_spots: set[str] = set()
        self.traffic_seconds = 0.0  # However well prefetches overlap, the program takes this long.
        self.link_seconds = 0.0
        self.by_instruction: dict[str, float] = collections.defaultdict(float)
        self._add(entry, 1)
        self.seconds = sum(self._parts.values()) + self.link_seconds
        self.bound = max(self._parts, key=lambda part: self._parts[part])

    def _add(self, name: str, repeats: int) -> None:
        computation = self._computations.get(name, {})
        for one in computation.values():
            if (sent := self._sent_bytes(one, computation)) is not None:
                if self._pace.link_bytes_per_second is None:
                    self.blind_spots.add("transfers between chips are not counted")
                self.link_seconds += repeats * sent / (self._pace.link_bytes_per_second or math.inf)
                continue
            if 'async_execution_thread="sparsecore"' in one.attributes and one.opcode.endswith("-start"):
                self._add_offloaded(one, computation, repeats)
            # Asynchronous copies are prefetches, which XLA schedules beneath other work.
            if one.opcode.endswith("-done"):
                self.traffic_seconds += repeats * one.memory_bytes(include_vmem=True) / self._pace.bytes_per_second
            if (
                one.opcode in FREE_OPCODES
                or one.opcode.endswith(("-start", "-done"))
                or one.name.startswith(self._skipped)
            ):
                continue
            if one.opcode == "while":
                self._add(one.called("body")[0], repeats * self._trips(one, computation))
            elif one.opcode in ("conditional", "call"):
                roles = ("branch_computations", "true_computation", "false_computation", "to_apply")
                for callee in (callee for role in roles for callee in one.called(role)):
                    self._add(callee, repeats)
            elif (
                one.opcode != "custom-call"
                or "tpu_custom_call" in one.attributes
                or self._dumps.of_instruction(one.name)
            ):
                times = self._times(one, computation)
                self.traffic_seconds += repeats * times["memory"]
                part = max(times, key=lambda part: times[part])
                self._parts[part] += repeats * (times[part] + DMA_LATENCY_SECONDS)
                self.by_instruction[one.name] += repeats * (times[part] + DMA_LATENCY_SECONDS)

    def _sent_bytes(self, one: Instruction, computation: Computation) -> float | None:
        """None unless it is a collective, or wraps one."""
        opcode = one.opcode.removesuffix("-start")
        if opcode in _COLLECTIVES or opcode in ("collective-permute", "collective-broadcast"):
            group = re.search(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d+)\])", one.attributes)
            size = math.inf if group is None else int(group[2] or group[1].count(",") + 1)
            held = sum(computation[name].memory_bytes(include_vmem=True) for name in one.operands)
            whole = held * size if opcode == "all-gather" and group else held
            return _COLLECTIVES.get(opcode, 1) * whole * (1 - 1 / size)
        callees = (*one.called("calls"), *one.called("to_apply")) if opcode != one.opcode else ()
        inner = (self._computations[name] for name in callees)
        amounts = (self._sent_bytes(part, holder) for holder in inner for part in holder.values())
        return next((amount for amount in amounts if amount is not None), None)

    def _add_offloaded(self, one: Instruction, computation: Computation, repeats: int) -> None:
        """A gather or scatter that XLA hands to the sparse cores, which must at least read and write its result."""
        *_, root = self._computations[(one.called("to_apply") or one.called("calls"))[0]].values()
        self._parts["memory"] += repeats * 2 * root.memory_bytes() / self._pace.bytes_per_second
        if (
            max(part.memory_bytes(include_vmem=True) for part in (root, *map(computation.__getitem__, one.operands)))
            > _TRIFLE
        ):
            self.blind_spots.add("work on the sparse cores is counted by its traffic alone")

    def _trips(self, loop: Instruction, caller: Computation) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        test, body = (self._computations[loop.called(role)[0]] for role in ("condition", "body"))
        with contextlib.suppress(LookupError, ValueError):
            return _counted_trips(
                test, body, [_origin(caller, name) for name in _origin(caller, loop.operands[0]).operands]
            )
        self.blind_spots.add("a loop whose length depends on data is counted once")
        return 1

    def _times(self, one: Instruction, computation: Computation) -> dict[str, float]:
        pace = self._pace
        products = self._flops(one, computation) / pace.peak_flops_per_second
        schedule = self._dumps.of_instruction(one.name)
        bundles = _bundles(schedule, _grid(one)) if schedule else 0.0
        return {
            "compute": max(products / ISSUE_RATE, bundles * pace.seconds_per_bundle / self._cores),
            "memory": self._traffic(one, computation) / pace.bytes_per_second,
        }

    def _fused(self, one: Instruction) -> Computation:
        return self._computations[one.called("calls")[0]] if one.opcode == "fusion" else {}

    def _flops(self, one: Instruction, computation: Computation) -> int:
        if one.opcode == "convolution":
            return convolution_flops(one, computation)
        fused = self._fused(one)
        return sum(self._flops(inner, fused) for inner in fused.values())

    def _traffic(self, one: Instruction, computation: Computation) -> int:
        operands = [computation[name] for name in one.operands]
        read = sum(min(array.memory_bytes(), self._needed(one, place, array)) for place, array in enumerate(operands))
        holder = self._fused(one) or {**computation, "": one}
        *_, root = holder.values()
        if root.opcode == "dynamic-update-slice":  # In place.
            return read + min(one.memory_bytes(), holder[root.operands[1]].memory_bytes(include_vmem=True))
        return read + one.memory_bytes()

    def _needed(self, user: Instruction, place: int, array: Instruction) -> int:
        """How much of one of its operands an instruction reads."""
        if place == 0 and user.opcode in _SELECTIONS:
            return user.memory_bytes(include_vmem=True)
        if place == 0 and user.opcode == "dynamic-update-slice":
            return 0
        fused = self._fused(user)
        if not fused:
            return array.memory_bytes(include_vmem=True)
        parameter = next(one for one in fused.values() if one.opcode == "parameter" and one.arguments == str(place))
        uses = (
            (one, index) for one in fused.values() for index, name in enumerate(one.operands) if name == parameter.name
        )
        return sum(self._needed(one, index, parameter) for one, index in uses)


def _grid(one: Instruction) -> list[int]:
    """The bounds of the loop in which XLA walks an operation's windows. Its own Mosaic kernels have theirs inside."""
    bounds = re.search(r'"iteration_bounds":\[([^\]]*)\]', one.attributes)
    if not bounds and (body := re.search(r'"body":"([^"]*)"', one.attributes)):
        text = base64.b64decode(body[1]).decode(errors="replace")
        bounds = re.search(r"iteration_bounds = array<i64: ([^>]*)>", text)
    return [int(bound) for bound in re.findall(r"\d+", bounds[1])] if bounds else []


def _bundles(schedule: Schedule, grid: list[int]) -> float:
    """No jaxpr says how often these branches are taken. One that skips a minor part starts or ends a reduction."""
    turns = next((bound for bound in reversed(grid) if bound > 1), 1)
    runs, is_looped = [1.0], [False]
    for span in schedule.spans[1:]:
        outer = schedule.spans[span.parent]
        if span.is_loop:
            factor = 1.0 if is_looped[span.parent] else math.prod(grid)
        else:
            factor = 1.0 if 2 * (span.end - span.start) > outer.end - outer.start else 1 / turns
        runs.append(runs[span.parent] * factor)
        is_looped.append(is_looped[span.parent] or span.is_loop)
    return float(np.dot(schedule.own_bundles(), runs))


def _counted_trips(test: Computation, body: Computation, initial: list[Instruction]) -> int:
    """Raises `LookupError` or `ValueError` unless the loop counts from one constant to another in even steps."""
    (*_, comparison), (*_, results) = test.values(), body.values()

    def place(one: Instruction) -> int:
        return int(re.findall(r"index=(\d+)", one.attributes)[0])

    def constant(one: Instruction) -> int:
        if one.opcode == "get-tuple-element" and place(_origin(body, results.operands[place(one)])) == place(one):
            one = initial[place(one)]  # XLA passes it round the loop unchanged.
        return int(one.arguments if one.opcode == "constant" else "")

    counter, limit = (_origin(test, name) for name in comparison.operands)
    increment = _origin(body, results.operands[place(counter)])
    step = constant(_origin(body, increment.operands[1]))
    if "direction=LT" not in comparison.attributes or increment.opcode != "add" or step <= 0:
        raise ValueError("it does not count up")
    return max(0, -((constant(initial[place(counter)]) - constant(limit)) // step))


def _origin(computation: Computation, name: str) -> Instruction:
    while (one := computation[name]).opcode in ("copy", "bitcast"):
        name = one.operands[0]
    return one
