"""The child that imports a FlyDSL candidate. It sees no inputs, and all that it leaves is a recorded program.

Nothing that it says is believed, except a verdict against itself.
"""

from pathlib import Path
from typing import Any

from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.named_sizes import resized
from maxagent.judge.protocol.requests import FlydslTraceRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.entries.flydsl_loading import amd_chip_of
from maxagent.judge.worker.flydsl import internals, recording
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.user_modules import import_source


def trace(request: FlydslTraceRequest) -> None:
    """Call the candidate on blank tensors of the request's shape, and write down the launches that it makes."""
    chip = amd_chip_of(request.platform)
    internals.choose_architecture(chip.architecture)
    with stage("import", "invalid", chip):
        module = import_source("kernel", request.source)
    if not callable(function := getattr(module, "workload", None)):
        raise Rejected("invalid", "the file must define a function `workload(*inputs)`")
    signature = request.task.at(request.sizes)
    with stage("trace", "invalid", chip), resized(module, request.sizes, request.task.full_sizes):
        arguments: list[Any] = [recording.blank(spec) for spec in signature.inputs]
        for position, value in sorted(signature.static_inputs.items()):
            arguments.insert(position, value)
        program, outputs = recording.record(function, arguments, chip)
    signature.require_outputs(outputs)
    program_file(Path()).write_text(program.model_dump_json())
