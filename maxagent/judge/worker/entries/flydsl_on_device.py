"""The child that runs a FlyDSL program on an AMD GPU, in JAX's buffers, and times it against the reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.protocol.flydsl_program import Address, Fill
from maxagent.judge.protocol.result import reports_rejection
from maxagent.judge.protocol.task import Platform, Signature, Task
from maxagent.judge.targets.base import Assessment
from maxagent.judge.worker.entries import on_device
from maxagent.judge.worker.entries.flydsl_programs import load
from maxagent.judge.worker.flydsl.compiled import LoweredProgram
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.flydsl.internals import wait_for_device
from maxagent.kernels.hardware import AmdChip

Launcher = Callable[[list[bytes]], None]


@reports_rejection
def measure(
    program: str, task: dict[str, Any], platform: dict[str, Any], given: str, variants: list[str], timed: bool
) -> dict[str, Any]:
    known, target = Task(**task), Platform(**platform)
    (replay,) = _replays([program], known, target)
    result = Assessment(flops=0, kernel_shares={"compute": 1, "memory": 1})
    return on_device.run_and_time(replay, result, known, target, given, variants, timed, replay.outputs)


@reports_rejection
def time_pair(
    programs: list[str], task: dict[str, Any], platform: dict[str, Any], given: str, variant: str
) -> dict[str, Any]:
    """Time the first of two programs, in turns with the second."""
    known = Task(**task)
    candidate, rival = _replays(programs, known, Platform(**platform))
    return on_device.run_pair(candidate, rival, known, given, variant)


def _replays(programs: list[str], task: Task, target: Platform) -> list["Replay"]:
    on_device.start_device()
    wait_for_device()  # FlyDSL reaches the GPU through HIP, which may fail where JAX's plugin works.
    assert isinstance(target.chip, AmdChip)
    replays = []
    for program in programs:
        lowered = load(program, task.full, target.chip)
        # The program has compiled already. What is left depends on this machine's linker and memory.
        with stage("linking", "unverified", target.chip):
            launchers = [compilation.executable() for compilation in lowered.compilations]
            replays.append(Replay(lowered, task.full, launchers, wait_for_device))
    return replays


class Replay:
    """Calling it launches the program on JAX's arrays. Its outputs and scratch are allocated once, as NaN."""

    def __init__(
        self, lowered: LoweredProgram, signature: Signature, launchers: list[Launcher], wait: Callable[[], None]
    ):
        self._program, self._signature, self._launchers, self._wait = lowered.program, signature, launchers, wait
        self._own: dict[int, jax.Array] = {}
        self._poison()

    def _poison(self) -> None:
        sizes = list(enumerate(self._program.buffers))[len(self._signature.inputs) :]
        self._own = jax.block_until_ready({number: jnp.full(size, 255, jnp.uint8) for number, size in sizes})

    def __call__(self, *inputs: jax.Array) -> dict[int, jax.Array]:
        buffers, launchers = dict(enumerate(jax.block_until_ready(inputs))) | self._own, iter(self._launchers)
        for step in self._program.steps:
            if isinstance(step, Fill):
                self._wait()
                buffers[step.buffer] = _filled(step.element, self._program.buffers[step.buffer]).block_until_ready()
            else:
                next(launchers)([_argument(one, buffers) for one in step.arguments])
        self._wait()  # FlyDSL launches on a stream that JAX does not know of.
        return buffers

    def outputs(self, buffers: dict[int, jax.Array]) -> list[np.ndarray]:
        pairs = zip(self._program.outputs, self._signature.outputs, strict=True)
        raw = ((np.array(buffers[one.buffer]).reshape(-1).view(np.uint8), one, spec) for one, spec in pairs)
        results = [contents[one.offset : one.offset + spec.nbytes] for contents, one, spec in raw]
        self._poison()
        return results


@functools.partial(jax.jit, static_argnums=(0, 1))
def _filled(element: str, size: int) -> jax.Array:
    pattern = np.frombuffer(bytes.fromhex(element), np.uint8)
    return jnp.tile(pattern, size // len(pattern))


def _argument(given: Address | str, buffers: dict[int, jax.Array]) -> bytes:
    if isinstance(given, Address):
        return (buffers[given.buffer].unsafe_buffer_pointer() + given.offset).to_bytes(8, "little")
    return bytes.fromhex(given)
