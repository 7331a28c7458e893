"""Running a recorded FlyDSL program in JAX's buffers."""

import ctypes

import jax.numpy as jnp
import numpy as np
from judging import needs_flydsl

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.flydsl_program import Address, Fill, FlydslProgram, LauncherCall
from maxagent.judge.protocol.task import Signature


@needs_flydsl
def test_a_replay_gives_launchers_the_addresses_of_jax_arrays():
    """A function that adds on the CPU stands in for the GPU's launcher."""
    from maxagent.judge.worker.entries.flydsl_on_device import LinkedProgram

    def add(arguments):
        source, target, count = (int.from_bytes(argument, "little") for argument in arguments)
        source, target = (
            np.ctypeslib.as_array((ctypes.c_float * count).from_address(address)) for address in (source, target)
        )
        target += source

    steps = [
        Fill(buffer=1, element=np.float32(10).tobytes().hex()),
        LauncherCall(ir="", arguments=[Address(buffer=0, offset=4), Address(buffer=1), "02000000"]),
    ]
    program, spec = (
        FlydslProgram(buffers=[12, 12], steps=steps, outputs=[Address(buffer=1)]),
        ArraySpec(shape=(3,), dtype="float32"),
    )
    replay = LinkedProgram(
        program,
        Signature(inputs=[spec], static_inputs={}, outputs=[spec]),
        [add],
        lambda: None,
    )
    for _ in range(2):
        assert replay.outputs(replay(jnp.arange(3.0)))[0].view(np.float32).tolist() == [11, 12, 10]
