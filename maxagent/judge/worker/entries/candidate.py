"""The one child that imports a candidate. It sees no inputs, and all that it leaves is traced programs.

Nothing that it says is believed, except a verdict against itself.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxagent.judge.protocol.named_sizes import resized
from maxagent.judge.protocol.result import Rejected, reports_rejection
from maxagent.judge.protocol.task import Platform, Signature, Sizes, Task
from maxagent.judge.worker.analysis.admission import admit
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.jaxpr.serialisation import write_program
from maxagent.judge.worker.shrinking.reduced_shapes import ShapeTrace, choose_reduced_shapes
from maxagent.sandbox.child import load_module


@reports_rejection
def export(source: str, task: dict[str, Any], platform: dict[str, Any], reduces: bool) -> dict[str, Any]:
    """Write the full shape's program as `0.json`, and those of reduced shapes after it, smallest first."""
    known, target = Task(**task), Platform(**platform)
    with jaxprs.as_chip(target):
        with stage("import", "invalid"):
            module = load_module("kernel", source)
        if not callable(function := getattr(module, "workload", None)):
            raise Rejected("invalid", "the file must define a function `workload(*inputs)`")

        def trace(sizes: Sizes) -> ShapeTrace:
            signature = known.at(sizes)
            with (
                stage("trace", "invalid"),
                resized(module, sizes, known.full_sizes),
            ):
                traced = jaxprs.trace(function, _as_taken_by(function, signature))
            return ShapeTrace(
                dict(sizes), signature, admit(traced, known, signature, target), known.reference_seconds(sizes)
            )

        traces = [trace({})]
        traces += choose_reduced_shapes(trace, known, traces[0]) if reduces else []
        with stage("export", "unverified"):
            for number, one in enumerate(traces):
                write_program(one.program.traced, Path(f"{number}.json"))
    return {"sizes": [one.sizes for one in traces]}


def _as_taken_by(function: Callable[..., Any], signature: Signature) -> Signature:
    """A kernel may leave out Python scalars at the end, which are often sizes that only the reference needs."""
    try:
        inspect.signature(function).bind(*signature.inputs, *signature.static_inputs)
    except (TypeError, ValueError):
        if min(signature.static_inputs, default=0) >= len(signature.inputs):
            return signature.model_copy(update={"static_inputs": {}})
    return signature
