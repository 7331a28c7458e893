"""The child that lowers a traced program for an NVIDIA GPU that is not there. Only the card's driver compiles it."""

from typing import Any

import jax

from maxagent.judge.protocol.result import reports_rejection
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.targets.base import Assessment
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.shrinking.reduced_shapes import interpretation_seconds


@reports_rejection
def assess(program: str, task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    known = Task(**task)
    loaded = admission.load(program, known, known.full, Platform(**platform), known.known_inputs())
    with stage("lowering", "invalid", admission.first_kernel_line(loaded)):
        function = rewrites.with_kernels(loaded.traced, lambda kernel: rewrites.with_params(kernel, interpret=False))
        jax.jit(function).trace(*jaxprs.abstract(known.full.inputs)).lower(lowering_platforms=("cuda",))
    return Assessment(
        flops=loaded.flops,
        kernel_shares=loaded.kernel_shares(known.traced_flops),
        interpretation_seconds=interpretation_seconds(loaded, known.full),
    ).model_dump(mode="json")
