"""Running a whole program: its launchers on the host, and each launch's workgroups in batches."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxagent.judge.cost_model.amd.tally import Tally
from maxagent.judge.protocol.flydsl_program import Address, Fill, FlydslProgram
from maxagent.judge.worker.flydsl.interpreter.control import BARRIERS, GOLDEN, LAUNCH, name_of, require_known, run_block
from maxagent.judge.worker.flydsl.interpreter.dataflow import reused_broadcasts
from maxagent.judge.worker.flydsl.interpreter.findings import Findings
from maxagent.judge.worker.flydsl.interpreter.in_flight import InFlight
from maxagent.judge.worker.flydsl.interpreter.memory import Buffer, GlobalMemory, Lds, is_copy
from maxagent.judge.worker.flydsl.interpreter.waits import releases_lds
from maxagent.judge.worker.flydsl.interpreter.waves import LANES, Batch, Extent, Waves
from maxagent.judge.worker.flydsl.ir import Block, Module, Operation, Unsupported, fields_of, parse_type

NAN_BYTE = 0xFF
_LANES_AT_ONCE = 8192  # More would leave the CPU's cache, and fewer would spend the time in Python.
_MOST_THREADS, _MOST_LDS = 1024, 2**20


class BadLaunch(Exception):
    """The runtime would refuse it."""


class _WavesDrift(Exception):
    """Only some of a workgroup's waves are at a barrier, so they cannot run in lockstep."""


@dataclass(frozen=True)
class RunOptions:
    """`garbage` is the byte in what nothing wrote, or None for noise.

    With a `sample`, only so many lanes' workgroups run, which `seed` picks.
    A `survey` counts what they do, skips most iterations of long loops, and looks for no races.
    """

    garbage: int | None = NAN_BYTE
    sample: int | None = None
    seed: int = 0
    survey: bool = False


@dataclass
class Execution:
    """`tallies` has each call's launches. `trusted` are the findings that no sampling can have caused."""

    buffers: list[Buffer]
    findings: Findings = field(default_factory=Findings)
    trusted: Findings = field(default_factory=Findings)
    tallies: list[list[Tally]] = field(default_factory=list)
    is_complete: bool = True

    @property
    def launches(self) -> list[Tally]:
        return [one for call in self.tallies for one in call]

    def read(self, address: Address, size: int, garbage: int = NAN_BYTE) -> tuple[np.ndarray, np.ndarray]:
        """The bytes, and which of them were written."""
        buffer, part = self.buffers[address.buffer], slice(address.offset, address.offset + size)
        written = np.ones(size, bool) if buffer.stamps is None else buffer.stamps[part] != 0
        return np.where(written, buffer.contents[part], np.uint8(garbage)), written


def execute(
    program: FlydslProgram, modules: Sequence[Module], inputs: Sequence[np.ndarray], architecture: str, mode: RunOptions
) -> Execution:
    """`inputs` are bytes, and `modules` are the program's calls, lowered. Raises `Unsupported` or `BadLaunch`."""
    for module in modules:
        require_known(module)
    with np.errstate(all="ignore"):
        with contextlib.suppress(_WavesDrift):
            return _Machine(program, inputs, architecture, mode, in_lockstep=True).run(modules)
        return _Machine(program, inputs, architecture, mode, in_lockstep=False).run(modules)


def _argument(given: Address | str, type_text: str) -> Any:
    if type_text == "!gpu.async.token":
        return None
    if isinstance(given, Address):
        return np.array([[GlobalMemory.address_of(given.buffer) + given.offset]])
    remaining = bytearray.fromhex(given)

    def take(text: str) -> Any:
        if (fields := fields_of(text)) is not None:
            return tuple(map(take, fields))
        kind = parse_type(text)
        value = np.frombuffer(bytes(remaining[: kind.nbytes]), kind.dtype).reshape(1, kind.width)
        del remaining[: kind.nbytes]
        return value

    return take(type_text)


class _Machine:
    def __init__(
        self,
        program: FlydslProgram,
        inputs: Sequence[np.ndarray],
        architecture: str,
        mode: RunOptions,
        in_lockstep: bool,
    ) -> None:
        self._program, self._architecture, self._mode, self._in_lockstep = program, architecture, mode, in_lockstep
        outputs = {address.buffer: f"output {number}" for number, address in enumerate(program.outputs)}
        buffers = [Buffer(f"input {number}", program.buffers[number], one) for number, one in enumerate(inputs)]
        for number, size in list(enumerate(program.buffers))[len(inputs) :]:
            buffers.append(Buffer(outputs.get(number, "a scratch tensor"), size, None))
        self._outcome = Execution(buffers)
        self._memory = GlobalMemory(buffers, self._outcome.findings, mode.garbage, checks=not mode.survey)

    def run(self, modules: Sequence[Module]) -> Execution:
        remaining = list(modules)
        launches_left = sum(one.name == LAUNCH for module in modules for one in module.host.walk())
        for step in self._program.steps:
            if isinstance(step, Fill):
                self._outcome.buffers[step.buffer].fill(bytes.fromhex(step.element))
                continue
            module = remaining.pop(0)
            self._outcome.tallies.append([])
            arguments = [_argument(*pair) for pair in zip(step.arguments, module.host.argument_types, strict=True)]
            # The host has no memory of its own here, so a launcher cannot read a tensor.
            nothing = GlobalMemory([], self._outcome.findings, 0, checks=False)
            single = self._batch(Block((), (), ()), (1, 1, 1), (1, 1, 1), np.zeros(1, int), 0, nothing, {}, 0, None)
            host = Waves(single, range(1))
            for op, operands in run_block(host, module.host, arguments, {}):
                if op.name != LAUNCH:
                    raise Unsupported(f"{name_of(op)} on the host")
                launches_left -= 1
                self._launch(module, op, operands, is_last=launches_left <= 0)
        return self._outcome

    def _launch(self, module: Module, op: Operation, operands: list[Any], is_last: bool) -> None:
        segments, kernel = op.integers("operandSegmentSizes"), op.word("kernel")
        if any(segments[7:10]):
            raise Unsupported("a launch in clusters")
        sizes = [int(one[0, 0]) for one in operands[segments[0] : sum(segments[:11])]]
        grid, block = (sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5])
        starts, lds_bytes = module.lds_layout(kernel)
        lds_bytes += sum(sizes[6:])
        if min(*grid, *block) < 1 or math.prod(block) > _MOST_THREADS or not 0 <= lds_bytes <= _MOST_LDS:
            raise BadLaunch(f"it launches a grid of {grid} with blocks of {block} and {lds_bytes} bytes of LDS")
        arguments = [_uniform(one) for one in operands[sum(segments[:11]) : sum(segments[:12])]]
        count, waves = math.prod(grid), -(-math.prod(block) // LANES)
        places, tally = self._sample(count, waves), None
        is_whole = len(places) == count
        if self._mode.survey:
            # A small launch may lay out the work of later ones, so it runs in full.
            skips = is_last or not is_whole
            tally = Tally(self._architecture, self._memory, grid, block, kernel, lds_bytes, len(places), skips)
            self._outcome.tallies[-1].append(tally)
        at_once = max(_LANES_AT_ONCE // LANES // (waves if self._in_lockstep else 1), 1)
        for first in range(0, len(places), at_once):
            code, together = module.kernels[kernel], places[first : first + at_once]
            batch = self._batch(code, grid, block, together, first, self._memory, starts, lds_bytes, tally)
            self._run_batch(batch, waves, code, arguments)
        self._memory.end_launch()
        if self._outcome.is_complete:
            self._outcome.trusted.update(self._outcome.findings)
        self._outcome.is_complete &= is_whole

    def _sample(self, count: int, waves: int) -> np.ndarray:
        """The first and last workgroups, and others spread in a way that no stride in the grid can match."""
        wanted = count if self._mode.sample is None else max(self._mode.sample // LANES // waves, 8)
        if count <= wanted:
            return np.arange(count)
        spread = (self._mode.seed * 2**0.5 + np.arange(1, wanted - 1) * GOLDEN) % 1
        return np.unique([0, count - 1, *(spread * count).astype(np.int64)])

    def _batch(
        self,
        kernel: Block,
        grid: Extent,
        block: Extent,
        places: np.ndarray,
        first: int,
        memory: GlobalMemory,
        starts: dict[str, int],
        lds_bytes: int,
        tally: Tally | None,
    ) -> Batch:
        findings, epochs = self._outcome.findings, np.zeros(len(places), np.int64)
        checks = not self._mode.survey
        lds = Lds(lds_bytes, first, len(places), findings, self._mode.garbage, checks, reused_broadcasts(kernel))
        in_flight = InFlight(kernel, len(starts), lds, findings) if checks and _manages_its_waits(kernel) else None
        return Batch(
            self._architecture, grid, block, places, first, memory, lds, starts, findings, tally, epochs, in_flight
        )

    def _run_batch(self, batch: Batch, count: int, kernel: Block, arguments: list[Any]) -> None:
        """The chip matches barriers by their order, not their place in the code. It waits for no finished wave."""
        teams = [range(count)] if self._in_lockstep else [range(number, number + 1) for number in range(count)]
        running = {waves: run_block(waves, kernel, arguments, {}) for waves in (Waves(batch, one) for one in teams)}
        while running := {waves: run for waves, run in running.items() if next(run, None)}:
            for waves in running:
                present: Any = waves.mask.reshape(len(batch.places), -1, LANES).any(axis=2)
                arrived = present.any(axis=1)
                if self._in_lockstep and (arrived != present.all(axis=1)).any():
                    raise _WavesDrift
                if not self._in_lockstep and not arrived.all():
                    raise Unsupported("a barrier that only some waves of some workgroups reach")
                if batch.tally:
                    batch.tally.counts["barrier"] += waves.runs()
            batch.lds.barrier(arrived)
            if batch.in_flight:
                batch.in_flight.pass_barrier()
            batch.memory.barrier()
            batch.epochs[arrived] += 1
        batch.lds.barrier(np.ones(len(batch.places), bool))


@functools.cache
def _manages_its_waits(kernel: Block) -> bool:
    """Otherwise every write to LDS has landed by the next barrier, and none needs to be followed."""
    return any(is_copy(op) or (name_of(op) in BARRIERS and not releases_lds(op)) for op in kernel.walk())


def _uniform(value: Any) -> Any:
    return tuple(map(_uniform, value)) if isinstance(value, tuple) else value[:1]
