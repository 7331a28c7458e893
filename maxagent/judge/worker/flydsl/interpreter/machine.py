"""Running a whole program: its launchers on the host, and each launch's workgroups in batches."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.protocol.flydsl_program import Address, Fill, FlydslProgram, LauncherCall
from maxagent.judge.worker.flydsl.interpreter.access import is_direct_copy
from maxagent.judge.worker.flydsl.interpreter.control import BARRIERS, LAUNCH, require_known, run_block
from maxagent.judge.worker.flydsl.interpreter.dataflow import tolerated_races
from maxagent.judge.worker.flydsl.interpreter.findings import Findings
from maxagent.judge.worker.flydsl.interpreter.global_memory import Buffer, GlobalMemory
from maxagent.judge.worker.flydsl.interpreter.in_flight import InFlight
from maxagent.judge.worker.flydsl.interpreter.launch import Launch, read_launch
from maxagent.judge.worker.flydsl.interpreter.lds import Lds
from maxagent.judge.worker.flydsl.interpreter.rocdl import name_of
from maxagent.judge.worker.flydsl.interpreter.tally import Tally
from maxagent.judge.worker.flydsl.interpreter.waits import releases_lds
from maxagent.judge.worker.flydsl.interpreter.waves import Batch, Waves
from maxagent.judge.worker.flydsl.ir import Block, Module, Unsupported, fields_of, parse_type

NAN_BYTE = 0xFF  # A float that is made of these bytes is NaN.
_LANES_AT_ONCE = 8192  # More would leave the CPU's cache, and fewer would spend the time in Python.


@dataclass(frozen=True)
class RunOptions:
    """How to run a program. By default, all of it runs and is checked."""

    garbage: int | None = NAN_BYTE  # The byte in memory that nothing has written, or None for noise.
    sample: int | None = None  # If it is given, each launch runs only workgroups with about this many lanes together.
    seed: int = 0  # It picks the sample.
    survey: bool = False  # A survey counts the work, skips most iterations of long loops, and looks for no races.


@dataclass
class Execution:
    """What one run of a program leaves behind."""

    buffers: list[Buffer]
    findings: Findings = field(default_factory=Findings)
    trusted: Findings = field(default_factory=Findings)  # The findings that sampling an earlier launch cannot cause.
    tallies_by_call: list[list[Tally]] = field(default_factory=list)  # A survey has a tally for each launch.

    @property
    def tallies(self) -> list[Tally]:
        return [tally for tallies in self.tallies_by_call for tally in tallies]

    def read(self, address: Address, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes at an address, and whether each was written. Those that were not read as NaN."""
        buffer = self.buffers[address.buffer]
        is_written = buffer.is_written(address.offset, size)
        contents = buffer.contents[address.offset : address.offset + size]
        return np.where(is_written, contents, np.uint8(NAN_BYTE)), is_written


def execute(
    program: FlydslProgram,
    modules: Sequence[Module],
    inputs: Sequence[np.ndarray],
    architecture: str,
    options: RunOptions,
) -> Execution:
    """Run a program on the bytes of its `inputs`. `modules` are its calls, lowered.

    Raises `Unsupported` or `BadLaunch`.
    """
    for module in modules:
        require_known(module)
    with np.errstate(all="ignore"):
        # It is quickest to run all of a workgroup's waves together. If they part ways, it starts over wave by wave.
        with contextlib.suppress(_WavesDiverge):
            return _Machine(program, inputs, architecture, options, in_lockstep=True).run(modules)
        return _Machine(program, inputs, architecture, options, in_lockstep=False).run(modules)


class _WavesDiverge(Exception):
    """Only some of a workgroup's waves are at a barrier, so they cannot run in lockstep."""


class _Machine:
    """The state of one run of a program."""

    def __init__(
        self,
        program: FlydslProgram,
        inputs: Sequence[np.ndarray],
        architecture: str,
        options: RunOptions,
        in_lockstep: bool,
    ) -> None:
        self._program, self._architecture, self._options = program, architecture, options
        self._in_lockstep, self._finds_races = in_lockstep, not options.survey
        self._execution = Execution(_buffers_of(program, inputs))
        self._findings = self._execution.findings
        self._memory = GlobalMemory(self._execution.buffers, self._findings, options.garbage, self._finds_races)
        self._has_skipped_workgroups = False

    def run(self, modules: Sequence[Module]) -> Execution:
        remaining_modules = list(modules)
        launches_left = sum(op.name == LAUNCH for module in modules for op in module.host.walk())
        for step in self._program.steps:
            if isinstance(step, Fill):
                self._execution.buffers[step.buffer].fill(bytes.fromhex(step.element))
                continue
            module = remaining_modules.pop(0)
            self._execution.tallies_by_call.append([])
            for launch in self._run_launcher(module, step):
                launches_left -= 1
                self._run_launch(launch, module.kernels[launch.kernel_name], is_last=launches_left <= 0)
        return self._execution

    def _run_launcher(self, module: Module, call: LauncherCall) -> Iterator[Launch]:
        """Run the host's code as one thread, and yield each launch that it makes."""
        pairs = zip(call.arguments, module.host.argument_types, strict=True)
        arguments = [_launcher_argument(given, type_text) for given, type_text in pairs]
        host = Batch(
            architecture=self._architecture,
            launch=Launch("host", grid=(1, 1, 1), block=(1, 1, 1)),
            workgroups=range(1),
            grid_indices=np.zeros(1, int),
            epochs=np.zeros(1, np.int64),
            # The host has no memory of its own here, so a launcher cannot read a tensor.
            memory=GlobalMemory([], self._findings, garbage=0, finds_races=False),
            lds=Lds(0, range(1), self._findings, self._options.garbage, self._finds_races, tolerated=set()),
            tally=None,
            in_flight=None,
        )
        for op, operands in run_block(Waves(host, range(1)), module.host, arguments, {}):
            if op.name != LAUNCH:
                raise Unsupported(f"{name_of(op)} on the host")
            yield read_launch(module, op, operands)

    def _run_launch(self, launch: Launch, kernel: Block, is_last: bool) -> None:
        grid_indices = launch.sample(self._options.sample, self._options.seed)
        is_sampled = len(grid_indices) < launch.workgroups
        tally = None
        if self._options.survey:
            # A small launch may lay out the work of later ones, so it runs in full.
            skips_iterations = is_last or is_sampled
            tally = Tally(launch, len(grid_indices), skips_iterations, self._memory, self._architecture)
            self._execution.tallies_by_call[-1].append(tally)

        waves_together = launch.waves if self._in_lockstep else 1
        batch_size = max(_LANES_AT_ONCE // WAVE_LANES // waves_together, 1)
        for first in range(0, len(grid_indices), batch_size):
            batch = self._new_batch(launch, kernel, first, grid_indices[first : first + batch_size], tally)
            self._run_batch(batch, kernel)
        self._memory.end_launch()

        if not self._has_skipped_workgroups:
            self._execution.trusted.update(self._findings)
        self._has_skipped_workgroups |= is_sampled

    def _new_batch(
        self, launch: Launch, kernel: Block, first: int, grid_indices: np.ndarray, tally: Tally | None
    ) -> Batch:
        workgroups, findings = range(first, first + len(grid_indices)), self._findings
        lds = Lds(
            launch.lds_bytes, workgroups, findings, self._options.garbage, self._finds_races, tolerated_races(kernel)
        )
        follows_waits = self._finds_races and _manages_its_waits(kernel)
        return Batch(
            architecture=self._architecture,
            launch=launch,
            workgroups=workgroups,
            grid_indices=grid_indices,
            epochs=np.zeros(len(workgroups), np.int64),
            memory=self._memory,
            lds=lds,
            tally=tally,
            in_flight=InFlight(kernel, len(launch.lds_starts), lds, findings) if follows_waits else None,
        )

    def _run_batch(self, batch: Batch, kernel: Block) -> None:
        """Run each group of waves to its next barrier in turn, until all have finished.

        The chip matches barriers by their order, and not by their place in the code. It waits for no finished wave.
        """
        wave_count = batch.launch.waves
        if self._in_lockstep:
            groups = [Waves(batch, range(wave_count))]
        else:
            groups = [Waves(batch, range(number, number + 1)) for number in range(wave_count)]
        runs = {waves: run_block(waves, kernel, batch.launch.arguments, {}) for waves in groups}
        while groups := [waves for waves in groups if next(runs[waves], None) is not None]:
            self._pass_barrier(batch, groups)
        batch.lds.barrier(np.ones(len(batch.workgroups), bool))  # This checks the accesses after the last barrier.

    def _pass_barrier(self, batch: Batch, groups: list[Waves]) -> None:
        if self._in_lockstep:
            (all_waves,) = groups
            is_wave_present = all_waves.active_waves()
            has_arrived = np.asarray(is_wave_present.any(axis=1))
            if (has_arrived != is_wave_present.all(axis=1)).any():
                raise _WavesDiverge
        elif all(waves.active_waves().all() for waves in groups):
            has_arrived = np.ones(len(batch.workgroups), bool)
        else:
            raise Unsupported("a barrier that only some waves of some workgroups reach")

        if batch.tally:
            batch.tally.counts.barriers += sum(waves.wave_runs() for waves in groups)
        batch.lds.barrier(has_arrived)
        if batch.in_flight:
            batch.in_flight.pass_barrier()
        batch.memory.barrier()
        batch.epochs[has_arrived] += 1


def _buffers_of(program: FlydslProgram, inputs: Sequence[np.ndarray]) -> list[Buffer]:
    output_names = {address.buffer: f"output {number}" for number, address in enumerate(program.outputs)}
    buffers = [Buffer(f"input {number}", program.buffers[number], contents) for number, contents in enumerate(inputs)]
    for number in range(len(inputs), len(program.buffers)):
        buffers.append(Buffer(output_names.get(number, "a scratch tensor"), program.buffers[number]))
    return buffers


def _launcher_argument(given: Address | str, type_text: str) -> Any:
    """The value of a recorded argument, which is an address, or else bytes in hexadecimal."""
    if type_text == "!gpu.async.token":  # It is the stream, which nothing looks into.
        return None
    if isinstance(given, Address):
        return np.array([[GlobalMemory.address_of(given.buffer) + given.offset]])
    return _take_value(bytearray.fromhex(given), type_text)


def _take_value(remaining: bytearray, type_text: str) -> Any:
    """Remove a value of this type from the start of the bytes. A struct becomes a tuple."""
    fields = fields_of(type_text)
    if fields is not None:
        return tuple(_take_value(remaining, field_type) for field_type in fields)
    value_type = parse_type(type_text)
    value = np.frombuffer(bytes(remaining[: value_type.nbytes]), value_type.dtype).reshape(1, value_type.width)
    del remaining[: value_type.nbytes]
    return value


@functools.cache
def _manages_its_waits(kernel: Block) -> bool:
    """Whether an access to LDS may still be in flight at a barrier. If not, none needs to be followed."""
    has_bare_barrier = any(name_of(op) in BARRIERS and not releases_lds(op) for op in kernel.walk())
    return has_bare_barrier or any(map(is_direct_copy, kernel.walk()))
