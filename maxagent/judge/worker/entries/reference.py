"""The child that first looks at a workload. No candidate is ever imported here."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.judge.protocol.arrays import write_arrays
from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.requests import DescribeRequest
from maxagent.judge.protocol.task import Signature, Task
from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.analysis.known_values import MAX_KNOWN_BYTES
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.inputs.pytrees import describe_structure
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.serialisation import write_program
from maxagent.judge.worker.shrinking.dimensions import find_shrinkable_dimensions


def describe(request: DescribeRequest) -> Task:
    """Leave the reference's program and the inputs that may steer a kernel in the scratch folder; return the `Task`."""
    file = WorkloadFile(request.seeded)
    arguments = file.arguments()
    with jaxprs.as_chip(request.platform):
        traced = file.trace(arguments)
        write_program(traced, program_file(Path()))
        program = summarise(traced)
    full = arguments.model_copy(update={"outputs": jaxprs.output_specs(traced)})
    if not full.outputs:
        raise TypeError("workload() must return at least one array")

    drawn = _draw_steering_inputs(file, full)
    write_arrays(Path(), "input", [drawn.get(index) for index in range(len(full.inputs))])

    bytes_read = [work.bytes_read(traced.jaxpr, variable) for variable in traced.jaxpr.invars]
    least_bytes = sum(bytes_read) + sum(spec.nbytes for spec in full.outputs)
    if hasattr(file.module, "get_bytes") and not request.seeded.workload.grad:
        itemsize = max(full.inputs, key=lambda spec: spec.nbytes).numpy_dtype.itemsize
        least_bytes = int(_require_amount("get_bytes", file.module.get_bytes(itemsize)))

    integers = {index: array for index, array in drawn.items() if not full.inputs[index].is_float}
    dimensions = find_shrinkable_dimensions(file, full, traced, integers) if request.finds_dimensions else {}
    counts_its_flops = hasattr(file.module, "get_flops")
    return Task(
        full=full,
        dimensions=dimensions,
        flops=_require_amount("get_flops", file.module.get_flops()) if counts_its_flops else program.flops,
        flops_source="get_flops" if counts_its_flops else "jaxpr",
        traced_flops=program.flops,
        cpu_seconds=program.cpu_seconds,
        least_bytes=least_bytes,
        dtype=str(getattr(file.module, "PEAK_DTYPE", None) or _peak_dtype(program, full)),
        constant_bytes=sum(array.nbytes for array in jaxprs.constants(traced)),
        used_inputs=[index for index, size in enumerate(bytes_read) if size],
        folder=Path.cwd(),
        drawn_inputs=list(drawn),
        input_tree=file.structure and describe_structure(file.structure, request.seeded.workload.source),
    )


def _draw_steering_inputs(file: WorkloadFile, full: Signature) -> dict[int, np.ndarray]:
    """Draw the inputs that may decide which paths a kernel takes: all integers, and the small floats."""
    # Floats steer a kernel as a router's logits do, and those are much smaller than what is routed.
    limit = min(MAX_KNOWN_BYTES, full.nbytes // 16)
    positions = [index for index, spec in enumerate(full.inputs) if not spec.is_float or spec.nbytes <= limit]
    return dict(zip(positions, file.draw(positions), strict=True))


def _require_amount(function: str, value: Any) -> float:
    """What the workload's `function` has returned, if it is a count."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"{function}() must return a number of zero or more, and returns {value!r:.40}")


def _peak_dtype(program: ProgramSummary, full: Signature) -> str:
    """The dtype that decides the chip's peak: that of the largest product's operands, or else of the largest input."""
    input_dtype = max(full.inputs, key=lambda spec: (spec.is_float, spec.nbytes)).dtype
    product = max((equation for equation, _ in program.outside), key=work.matrix_flops, default=None)
    if product is None or not work.matrix_flops(product):
        return input_dtype
    operands: list[Any] = product.invars[:2]
    operand_dtype = str(max((operand.aval.dtype for operand in operands), key=lambda dtype: dtype.itemsize))
    # Inputs that the reference widens to float32 before a product need not be widened by a kernel.
    was_widened = operand_dtype == "float32" and input_dtype.endswith("float16")
    return input_dtype if was_widened else operand_dtype
