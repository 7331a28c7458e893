"""Lowering a traced program to Mosaic for a named chip, which needs neither the chip nor its compiler."""

import jax
from jax.extend.core import JaxprEqn

from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices
from maxagent.kernels.hardware import TpuChip


def lower(program: ProgramSummary, signature: Signature, chip: TpuChip) -> None:
    """Lower the program, and let through whatever JAX raises. It must be called inside `jaxprs.as_chip`."""

    def for_mosaic(kernel: JaxprEqn) -> JaxprEqn:
        return rewrites.with_params(kernel, interpret=False, cost_estimate=None)

    function = rewrites.with_kernels(program.traced, for_mosaic)
    inputs = jaxprs.abstract(signature.inputs)
    if chip.devices > 1:
        jitted = slices.jit_on_devices(function, inputs, signature.outputs, jax.devices("cpu")[: chip.devices])
    else:
        jitted = jax.jit(function)
    jitted.trace(*inputs).lower(lowering_platforms=("tpu",))
