"""Lowering a traced program to Mosaic for a named chip, which needs neither the chip nor its compiler."""

from typing import Any

import jax

from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices
from maxagent.kernels.hardware import TpuChip


def lower(program: ProgramSummary, signature: Signature, chip: TpuChip) -> None:
    """Raises what JAX raises. It must be called inside `jaxprs.as_chip`."""

    def for_mosaic(kernel: Any) -> Any:
        return rewrites.with_params(kernel, interpret=False, cost_estimate=None)

    function, inputs = rewrites.with_kernels(program.traced, for_mosaic), jaxprs.abstract(signature.inputs)
    if chip.devices > 1:
        jitted = slices.jit_on_devices(function, inputs, signature.outputs, jax.devices("cpu")[: chip.devices])
    else:
        jitted = jax.jit(function)
    jitted.trace(*inputs).lower(lowering_platforms=("tpu",))
