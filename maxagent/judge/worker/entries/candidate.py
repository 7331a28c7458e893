"""The child that imports a JAX candidate. It sees no inputs, and all that it leaves is traced programs.

Nothing that it says is believed, except a verdict against itself.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.named_sizes import resized
from maxagent.judge.protocol.replies import TraceReply
from maxagent.judge.protocol.requests import TraceRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Signature, Sizes
from maxagent.judge.worker.analysis.admission import admit
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.jaxpr.serialisation import write_program
from maxagent.judge.worker.shrinking.reduced_shapes import ShapeTrace, choose_reduced_shapes
from maxagent.sandbox.child import load_module


def trace(request: TraceRequest) -> TraceReply:
    """Write the full shape's program, and after it those of reduced shapes, smallest first."""
    task, platform = request.task, request.platform
    with jaxprs.as_chip(platform):
        with stage("import", "invalid"):
            module = load_module("kernel", request.source)
        if not callable(function := getattr(module, "workload", None)):
            raise Rejected("invalid", "the file must define a function `workload(*inputs)`")

        def trace_at(sizes: Sizes) -> ShapeTrace:
            signature = task.at(sizes)
            with stage("trace", "invalid"), resized(module, sizes, task.full_sizes):
                traced = jaxprs.trace(function, _as_taken_by(function, signature))
            program = admit(traced, task, signature, platform)
            return ShapeTrace(dict(sizes), signature, program, task.reference_seconds(sizes))

        full = trace_at({})
        reduced = choose_reduced_shapes(trace_at, task, full) if request.reduces else []
        with stage("export", "unverified"):
            for number, shape_trace in enumerate([full, *reduced]):
                write_program(shape_trace.program.traced, program_file(Path(), number))
    return TraceReply(reduced_sizes=[shape_trace.sizes for shape_trace in reduced])


def _as_taken_by(function: Callable[..., Any], signature: Signature) -> Signature:
    """A kernel may leave out Python scalars at the end, which are often sizes that only the reference needs."""
    try:
        inspect.signature(function).bind(*signature.inputs, *signature.static_inputs)
    except (TypeError, ValueError):
        scalars_come_last = min(signature.static_inputs, default=0) >= len(signature.inputs)
        if scalars_come_last:
            return signature.model_copy(update={"static_inputs": {}})
    return signature
