"""The child that first looks at a workload. No candidate is ever imported here."""

import contextlib
import math
from pathlib import Path
from typing import Any

from maxagent.judge.protocol.arrays import write_arrays
from maxagent.judge.protocol.task import Platform, SeededWorkload, Signature, Task
from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.analysis.known_values import MAX_KNOWN_BYTES
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.serialisation import write_program
from maxagent.judge.worker.shrinking.dimensions import find_shrinkable_dimensions


def describe(origin: dict[str, Any], platform: dict[str, Any], reduces: bool) -> dict[str, Any]:
    """Leave the reference's program and the inputs that may steer a kernel in the scratch folder; return the `Task`."""
    file = WorkloadFile(SeededWorkload(**origin))
    arguments = file.arguments()
    with jaxprs.as_chip(Platform(**platform)):
        traced = file.trace(arguments)
        write_program(traced, Path("0.json"))
        program = summarise(traced)
    full = arguments.model_copy(update={"outputs": jaxprs.output_specs(traced)})
    if not full.outputs:
        raise TypeError("workload() must return at least one array")

    whole = [index for index, spec in enumerate(full.inputs) if not spec.is_float]
    # Floats steer a kernel as a router's logits do, and those are much smaller than what is routed.
    limit = min(MAX_KNOWN_BYTES, full.nbytes // 16)
    wanted = [index for index, spec in enumerate(full.inputs) if index in whole or spec.nbytes <= limit]
    drawn = dict(zip(wanted, file.draw(wanted), strict=True))
    write_arrays(Path(), "input", [drawn.get(index) for index in range(len(full.inputs))])

    read = [work.bytes_read(traced.jaxpr, variable) for variable in traced.jaxpr.invars]
    counts_itself = hasattr(file.module, "get_flops")
    least_bytes = sum(read) + sum(spec.nbytes for spec in full.outputs)
    if hasattr(file.module, "get_bytes") and not origin["workload"]["grad"]:
        itemsize = max(full.inputs, key=lambda spec: spec.nbytes).numpy_dtype.itemsize
        least_bytes = int(_amount("get_bytes", file.module.get_bytes(itemsize)))
    return Task(
        full=full,
        dimensions=find_shrinkable_dimensions(file, full, traced, {index: drawn[index] for index in whole})
        if reduces
        else {},
        flops=_amount("get_flops", file.module.get_flops()) if counts_itself else program.flops,
        flops_source="get_flops" if counts_itself else "jaxpr",
        traced_flops=program.flops,
        cpu_seconds=program.cpu_seconds,
        least_bytes=least_bytes,
        dtype=str(getattr(file.module, "PEAK_DTYPE", None) or _peak_dtype(program, full)),
        constant_bytes=sum(array.nbytes for array in jaxprs.constants(traced)),
        used_inputs=[index for index, size in enumerate(read) if size],
        folder=Path.cwd(),
        drawn_inputs=wanted,
    ).model_dump(mode="json")


def _amount(function: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"{function}() must return a number of zero or more, and returns {value!r:.40}")


def _peak_dtype(program: ProgramSummary, full: Signature) -> str:
    """Inputs that the reference widens to float32 before a product need not be widened by a kernel."""
    largest = max(full.inputs, key=lambda spec: (spec.is_float, spec.nbytes)).dtype
    product = max((equation for equation, _ in program.outside), key=work.matrix_flops, default=None)
    if product is None or not work.matrix_flops(product):
        return largest
    operands: list[Any] = product.invars[:2]
    widest = str(max((one.aval.dtype for one in operands), key=lambda dtype: dtype.itemsize))
    return largest if widest == "float32" and largest.endswith("float16") else widest
