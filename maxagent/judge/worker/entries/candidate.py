"""The child that imports a JAX candidate. It sees no inputs, and all that it leaves is traced programs.

Nothing that it says is believed, except a verdict against itself.
"""

from pathlib import Path

from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.named_sizes import resized
from maxagent.judge.protocol.replies import TraceReply
from maxagent.judge.protocol.requests import TraceRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Sizes
from maxagent.judge.worker.analysis.admission import admit
from maxagent.judge.worker.inputs import pytrees
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.jaxpr.serialisation import write_program
from maxagent.judge.worker.shrinking.reduced_shapes import ShapeTrace, choose_reduced_shapes
from maxagent.judge.worker.user_modules import import_source


def trace(request: TraceRequest) -> TraceReply:
    """Write the full shape's program, and after it those of reduced shapes, smallest first."""
    task, platform = request.task, request.platform
    with jaxprs.as_chip(platform):
        with stage("import", "invalid"):
            module = import_source("kernel", request.source)
            structure = pytrees.rebuild_structure(task.input_tree, request.source) if task.input_tree else None
        if not callable(function := getattr(module, "workload", None)):
            raise Rejected("invalid", "the file must define a function `workload(*inputs)`")

        def trace_at(sizes: Sizes) -> ShapeTrace:
            signature = task.at(sizes)
            with stage("trace", "invalid"), resized(module, sizes, task.full_sizes):
                traced = jaxprs.trace(pytrees.kernel_over_leaves(function, structure), signature)
            program = admit(traced, task, signature, platform)
            return ShapeTrace(dict(sizes), signature, program, task.reference_seconds(sizes))

        full = trace_at({})
        reduced = choose_reduced_shapes(trace_at, task, full) if request.reduces else []
        with stage("export", "unverified"):
            for number, shape_trace in enumerate([full, *reduced]):
                write_program(shape_trace.program.traced, program_file(Path(), number))
    return TraceReply(reduced_sizes=[shape_trace.sizes for shape_trace in reduced])
