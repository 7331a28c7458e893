"""The child that lowers a traced program for an NVIDIA GPU that is not there. Only the card's driver compiles it."""

import jax

from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.requests import AssessRequest
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.shrinking.reduced_shapes import interpretation_seconds


def assess(request: AssessRequest) -> Assessment:
    """Lower the program for CUDA, and count its work."""
    task = request.task
    program = admission.load(request.program, task, task.full, request.platform, task.known_inputs())
    with stage("lowering", "invalid", admission.first_kernel_line(program)):
        function = rewrites.with_kernels(program.traced, lambda kernel: rewrites.with_params(kernel, interpret=False))
        jax.jit(function).trace(*jaxprs.abstract(task.full.inputs)).lower(lowering_platforms=("cuda",))
    return Assessment(
        flops=program.flops,
        kernel_shares=program.kernel_shares(task.traced_flops),
        interpretation_seconds=interpretation_seconds(program, task.full),
    )
