"""The time of the operations that XLA compiles itself, from the optimised HLO, at the same rates as a kernel's."""

import base64
import collections
import math
import re
from collections.abc import Sequence

import numpy as np

from maxagent.judge.cost_model.tpu.fusions import NEGLIGIBLE_BYTES, XlaTime, longest_part
from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, ISSUE_RATE, TpuRates
from maxagent.judge.protocol.diagnosis import Bound
from maxagent.judge.worker.analysis.hlo import FREE_OPCODES, Computation, Instruction, convolution_flops, parse_module
from maxagent.judge.worker.libtpu.hlo_loops import trip_count
from maxagent.judge.worker.libtpu.schedule import Dumps, Schedule

_SELECTIONS = ("slice", "dynamic-slice", "gather")
_CALLEE_ROLES = ("branch_computations", "true_computation", "false_computation", "to_apply")
# How many times each device sends all but its own share of the whole array.
_COLLECTIVE_ROUNDS = {
    "all-reduce": 2,
    **dict.fromkeys(("all-gather", "all-to-all", "ragged-all-to-all", "reduce-scatter"), 1),
    **dict.fromkeys(("collective-permute", "collective-broadcast"), 1),
}
# The groups are either listed, as in `{{0,1},{2,3}}`, or given by their count and size, as in `[2,2]`.
_REPLICA_GROUPS = re.compile(r"replica_groups=(?:\{\{(?P<first_group>[\d,]+)\}|\[\d+,(?P<size>\d+)\])")


class HloTimer:
    """Times a module. Operations run in turn, and each takes the longest of its traffic, products and schedule.

    Instructions whose names start with one of `kernel_names` are left out, since they are estimated elsewhere.
    """

    def __init__(self, module: str, dumps: Dumps, rates: TpuRates, cores: int, kernel_names: Sequence[str]) -> None:
        self._computations, entry = parse_module(module)
        self._dumps, self._rates, self._cores, self._kernel_names = dumps, rates, cores, tuple(kernel_names)
        self._seconds_by_bound: dict[Bound, float] = collections.defaultdict(float, {"memory": 0.0})
        self._traffic_seconds = self._link_seconds = 0.0
        self._blind_spots: set[str] = set()
        self.seconds_by_instruction: dict[str, float] = collections.defaultdict(float)
        self._add_computation(entry, repeats=1)

    def total(self) -> XlaTime:
        return XlaTime(
            seconds=sum(self._seconds_by_bound.values()) + self._link_seconds,
            link_seconds=self._link_seconds,
            traffic_seconds=self._traffic_seconds,
            bound=longest_part(self._seconds_by_bound),
            blind_spots=self._blind_spots,
        )

    def _add_computation(self, name: str, repeats: int) -> None:
        computation = self._computations.get(name, {})
        for instruction in computation.values():
            self._add_instruction(instruction, computation, repeats)

    def _add_instruction(self, instruction: Instruction, computation: Computation, repeats: int) -> None:
        opcode = instruction.opcode
        if (sent_bytes := self._sent_bytes(instruction, computation)) is not None:
            self._add_transfer(repeats * sent_bytes)
        elif opcode.endswith("-start"):
            if 'async_execution_thread="sparsecore"' in instruction.attributes:
                self._add_offloaded(instruction, computation, repeats)
        elif opcode.endswith("-done"):
            # Asynchronous copies are prefetches, which XLA schedules beneath other work.
            self._traffic_seconds += repeats * _all_bytes(instruction) / self._rates.bytes_per_second
        elif opcode in FREE_OPCODES or instruction.name.startswith(self._kernel_names):
            return
        elif opcode == "while":
            self._add_loop(instruction, computation, repeats)
        elif opcode in ("conditional", "call"):
            for role in _CALLEE_ROLES:
                for callee in instruction.called(role):
                    self._add_computation(callee, repeats)
        elif opcode != "custom-call" or self._has_code(instruction):
            self._add_operation(instruction, computation, repeats)

    def _has_code(self, custom_call: Instruction) -> bool:
        """Whether a custom call runs on the core: it is one of XLA's own Mosaic kernels, or it has a schedule."""
        return "tpu_custom_call" in custom_call.attributes or self._dumps.of_instruction(custom_call.name) is not None

    def _add_transfer(self, sent_bytes: float) -> None:
        if self._rates.link_bytes_per_second is None:
            self._blind_spots.add("transfers between chips are not counted")
        else:
            self._link_seconds += sent_bytes / self._rates.link_bytes_per_second

    def _add_offloaded(self, start: Instruction, computation: Computation, repeats: int) -> None:
        """Add a gather or scatter that XLA hands to the sparse cores, which must at least read and write its result."""
        callee = (start.called("to_apply") or start.called("calls"))[0]
        *_, root = self._computations[callee].values()
        self._seconds_by_bound["memory"] += repeats * 2 * root.memory_bytes() / self._rates.bytes_per_second
        arrays = [root, *(computation[name] for name in start.operands)]
        if max(map(_all_bytes, arrays)) > NEGLIGIBLE_BYTES:
            self._blind_spots.add("work on the sparse cores is counted by its traffic alone")

    def _add_loop(self, loop: Instruction, computation: Computation, repeats: int) -> None:
        iterations = trip_count(loop, computation, self._computations)
        if iterations is None:
            self._blind_spots.add("a loop whose length depends on data is counted once")
            iterations = 1
        self._add_computation(loop.called("body")[0], repeats * iterations)

    def _add_operation(self, instruction: Instruction, computation: Computation, repeats: int) -> None:
        rates, schedule = self._rates, self._dumps.of_instruction(instruction.name)
        product_seconds = self._flops(instruction, computation) / rates.peak_flops_per_second / ISSUE_RATE
        bundles = _issued_bundles(schedule, _window_grid(instruction)) if schedule else 0.0
        times: dict[Bound, float] = {
            "compute": max(product_seconds, bundles * rates.seconds_per_bundle / self._cores),
            "memory": self._traffic(instruction, computation) / rates.bytes_per_second,
        }
        bound = longest_part(times)
        seconds = repeats * (times[bound] + DMA_LATENCY_SECONDS)
        self._traffic_seconds += repeats * times["memory"]
        self._seconds_by_bound[bound] += seconds
        self.seconds_by_instruction[instruction.name] += seconds

    def _sent_bytes(self, instruction: Instruction, computation: Computation) -> float | None:
        """What each device sends, if the instruction is a collective or starts a computation that has one."""
        if instruction.opcode.removesuffix("-start") in _COLLECTIVE_ROUNDS:
            return _collective_bytes(instruction, computation)
        if not instruction.opcode.endswith("-start"):
            return None
        for name in (*instruction.called("calls"), *instruction.called("to_apply")):
            callee = self._computations[name]
            for inner in callee.values():
                if (sent_bytes := self._sent_bytes(inner, callee)) is not None:
                    return sent_bytes
        return None

    def _fused_computation(self, instruction: Instruction) -> Computation:
        """What is inside a fusion. It is empty for any other instruction."""
        return self._computations[instruction.called("calls")[0]] if instruction.opcode == "fusion" else {}

    def _flops(self, instruction: Instruction, computation: Computation) -> int:
        """The work of its matrix products, all of which XLA writes as convolutions."""
        if instruction.opcode == "convolution":
            return convolution_flops(instruction, computation)
        fused = self._fused_computation(instruction)
        return sum(self._flops(inner, fused) for inner in fused.values())

    def _traffic(self, instruction: Instruction, computation: Computation) -> int:
        """The bytes that it reads from main memory and writes there."""
        read = 0
        for position, name in enumerate(instruction.operands):
            operand = computation[name]
            read += min(operand.memory_bytes(), self._needed_bytes(instruction, position, operand))

        written = instruction.memory_bytes()
        fused = self._fused_computation(instruction)
        root = list(fused.values())[-1] if fused else instruction
        if root.opcode == "dynamic-update-slice":  # It works in place.
            update = (fused or computation)[root.operands[1]]
            written = min(written, _all_bytes(update))
        return read + written

    def _needed_bytes(self, user: Instruction, position: int, operand: Instruction) -> int:
        """How much of one of its operands an instruction reads."""
        if position == 0 and user.opcode in _SELECTIONS:
            return _all_bytes(user)
        if position == 0 and user.opcode == "dynamic-update-slice":
            return 0
        fused = self._fused_computation(user).values()
        if not fused:
            return _all_bytes(operand)
        parameter = next(inner for inner in fused if inner.opcode == "parameter" and inner.arguments == str(position))
        return sum(
            self._needed_bytes(inner, inner_position, parameter)
            for inner in fused
            for inner_position, name in enumerate(inner.operands)
            if name == parameter.name
        )


def _all_bytes(instruction: Instruction) -> int:
    """The size of its result, whether that is in main memory or in VMEM."""
    return instruction.memory_bytes(include_vmem=True)


def _collective_bytes(collective: Instruction, computation: Computation) -> float:
    """What each device sends. One that names no groups of devices is taken to send all of its operands."""
    opcode = collective.opcode.removesuffix("-start")
    operand_bytes = sum(_all_bytes(computation[name]) for name in collective.operands)
    groups = _REPLICA_GROUPS.search(collective.attributes)
    if groups is None:
        return _COLLECTIVE_ROUNDS[opcode] * operand_bytes
    group_size = int(groups["size"]) if groups["size"] else groups["first_group"].count(",") + 1
    whole_bytes = operand_bytes * group_size if opcode == "all-gather" else operand_bytes
    return _COLLECTIVE_ROUNDS[opcode] * whole_bytes * (1 - 1 / group_size)


def _window_grid(instruction: Instruction) -> list[int]:
    """The bounds of the loop in which XLA walks an operation's windows. Its own Mosaic kernels have theirs inside."""
    bounds = re.search(r'"iteration_bounds":\[([^\]]*)\]', instruction.attributes)
    if not bounds and (body := re.search(r'"body":"([^"]*)"', instruction.attributes)):
        mosaic_text = base64.b64decode(body[1]).decode(errors="replace")
        bounds = re.search(r"iteration_bounds = array<i64: ([^>]*)>", mosaic_text)
    return [int(bound) for bound in re.findall(r"\d+", bounds[1])] if bounds else []


def _issued_bundles(schedule: Schedule, grid: list[int]) -> float:
    """The bundles that an operation issues over its whole grid. No jaxpr says how often its branches are taken."""
    innermost_steps = next((bound for bound in reversed(grid) if bound > 1), 1)
    runs, is_in_grid_loop = [1.0], [False]
    for span in schedule.spans[1:]:
        parent = schedule.spans[span.parent]
        is_minor = 2 * (span.end - span.start) <= parent.end - parent.start
        if span.is_loop and not is_in_grid_loop[span.parent]:
            runs_per_parent: float = math.prod(grid)
        elif not span.is_loop and is_minor:
            runs_per_parent = 1 / innermost_steps  # Such a branch is taken to start or end a reduction.
        else:
            runs_per_parent = 1.0
        runs.append(runs[span.parent] * runs_per_parent)
        is_in_grid_loop.append(is_in_grid_loop[span.parent] or span.is_loop)
    return float(np.dot(schedule.own_bundles(), runs))
