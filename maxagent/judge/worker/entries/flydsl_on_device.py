"""The children that run a FlyDSL program on an AMD GPU, in JAX's buffers, and time it."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.protocol.flydsl_program import Address, Fill, FlydslProgram
from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.requests import MeasureRequest, TaskRequest, TimePairRequest
from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.entries import on_device
from maxagent.judge.worker.entries.flydsl_loading import amd_chip_of, load
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.flydsl.internals import wait_for_device

Launcher = Callable[[list[bytes]], None]  # A linked `@flyc.jit` function, which takes the bytes of each argument.
Buffers = dict[int, jax.Array]  # A program's buffers on the device, by number.


def measure(request: MeasureRequest) -> Assessment:
    """Run every variant, then time the program on the first, in turns with the reference."""
    _start_device()
    candidate = _link(request.program, request)
    untimed = Assessment(flops=0, kernel_shares={"compute": 1, "memory": 1})
    return on_device.run_and_time(candidate, untimed, request, candidate.outputs)


def time_pair(request: TimePairRequest) -> PairedTiming:
    """Link two programs, and time the first in turns with the second."""
    _start_device()
    return on_device.time_executables(_link(request.program, request), _link(request.rival_program, request), request)


def _start_device() -> None:
    on_device.start_device()
    wait_for_device()  # FlyDSL reaches the GPU through HIP, which may fail where JAX's plugin works.


def _link(file: Path, request: TaskRequest) -> "LinkedProgram":
    chip, signature = amd_chip_of(request.platform), request.task.full
    lowered = load(file, signature, chip)
    # The program has compiled already. What is left depends on this machine's linker and memory.
    with stage("linking", "unverified", chip):
        launchers = [compilation.executable() for compilation in lowered.compilations]
        return LinkedProgram(lowered.program, signature, launchers, wait_for_device)


class LinkedProgram:
    """A program that is launched by calling it on JAX's arrays. Its outputs and scratch are allocated once, as NaN."""

    def __init__(
        self, program: FlydslProgram, signature: Signature, launchers: list[Launcher], wait: Callable[[], None]
    ) -> None:
        """`launchers` has one for each of the program's calls, and `wait` waits for all that they have launched."""
        self._program = program
        self._signature = signature
        self._launchers = launchers
        self._wait = wait
        self._own_buffers = self._poisoned_buffers()

    def __call__(self, *inputs: jax.Array) -> Buffers:
        buffers = dict(enumerate(jax.block_until_ready(inputs))) | self._own_buffers
        launchers = iter(self._launchers)
        for step in self._program.steps:
            if isinstance(step, Fill):
                self._wait()
                buffers[step.buffer] = _filled(step.element, self._program.buffers[step.buffer]).block_until_ready()
            else:
                next(launchers)([_argument_bytes(argument, buffers) for argument in step.arguments])
        self._wait()  # FlyDSL launches on a stream that JAX does not know of.
        return buffers

    def outputs(self, buffers: Buffers) -> list[np.ndarray]:
        """Copy the outputs' bytes out of what a call has returned, and poison the buffers for the next call."""
        outputs = []
        for address, spec in zip(self._program.outputs, self._signature.outputs, strict=True):
            contents = np.array(buffers[address.buffer]).reshape(-1).view(np.uint8)
            outputs.append(contents[address.offset : address.offset + spec.nbytes])
        self._own_buffers = self._poisoned_buffers()
        return outputs

    def _poisoned_buffers(self) -> Buffers:
        sizes = list(enumerate(self._program.buffers))[len(self._signature.inputs) :]
        return jax.block_until_ready({number: jnp.full(size, 255, jnp.uint8) for number, size in sizes})


@functools.partial(jax.jit, static_argnums=(0, 1))
def _filled(element: str, size: int) -> jax.Array:
    pattern = np.frombuffer(bytes.fromhex(element), np.uint8)
    return jnp.tile(pattern, size // len(pattern))


def _argument_bytes(argument: Address | str, buffers: Buffers) -> bytes:
    if isinstance(argument, Address):
        return (buffers[argument.buffer].unsafe_buffer_pointer() + argument.offset).to_bytes(8, "little")
    return bytes.fromhex(argument)
