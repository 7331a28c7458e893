"""What a traced candidate must satisfy before it is compiled."""

from collections.abc import Sequence
from pathlib import Path

from jax.extend.core import ClosedJaxpr, JaxprEqn

from maxagent.judge.protocol.advice import advice_on
from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Signature, Task
from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.analysis.known_values import KnownArray
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.jaxpr import jax_internals, jaxprs
from maxagent.judge.worker.jaxpr.errors import line_suffix, stage
from maxagent.judge.worker.jaxpr.serialisation import read_program
from maxagent.kernels.hardware import TpuChip

MIB = 2**20
_MAX_EXTRA_CONSTANT_BYTES = 16 * MIB  # Beyond the reference's own, as room for masks and tables.


def load(
    file: Path, task: Task, signature: Signature, platform: Platform, inputs: Sequence[KnownArray]
) -> ProgramSummary:
    """Read a serialised program, and `admit` it afresh, since the process that wrote it had imported the candidate."""
    with stage("loading the traced program", "unverified"):
        return admit(read_program(file, platform.name), task, signature, platform, inputs)


def admit(
    traced: ClosedJaxpr, task: Task, signature: Signature, platform: Platform, inputs: Sequence[KnownArray] = ()
) -> ProgramSummary:
    """Return the summary of a candidate, or raise `Rejected` for a fault that shows without compiling it."""
    _require_no_foreign_calls(traced)
    _require_few_constants(traced, task)
    signature.require_outputs(jaxprs.output_specs(traced))
    _require_integer_inputs_read(traced, task, signature)
    program = summarise(traced, inputs)
    for call in program.kernels:
        if call.fault:
            raise Rejected("wrong", call.fault, line=line_of(call.equation) or None)
    if isinstance(platform.chip, TpuChip):
        _require_buffers_fit(program, platform.chip)
    return program


def _require_no_foreign_calls(traced: ClosedJaxpr) -> None:
    primitives = {equation.primitive.name for equation in jaxprs.all_equations(traced.jaxpr)}
    if any("callback" in name and "debug" not in name for name in primitives):
        raise Rejected("invalid", "the kernel calls back into Python; all its work must be in the traced program")
    if "ffi_call" in primitives:
        raise Rejected("invalid", "the kernel calls native code; all its work must be in the traced program")


def _require_few_constants(traced: ClosedJaxpr, task: Task) -> None:
    constant_bytes = sum(array.nbytes for array in jaxprs.constants(traced))
    if constant_bytes > task.constant_bytes + _MAX_EXTRA_CONSTANT_BYTES:
        raise Rejected(
            "invalid",
            f"the program holds {constant_bytes / MIB:.0f} MiB of constants, and the limit is "
            f"{_MAX_EXTRA_CONSTANT_BYTES // MIB} MiB more than the reference; compute them in the program",
        )


def _require_integer_inputs_read(traced: ClosedJaxpr, task: Task, signature: Signature) -> None:
    """Reject a kernel that ignores an integer input. Not every one can be varied, so no output need show that."""
    for index in task.used_inputs:
        spec = signature.inputs[index]
        if not spec.is_float and not work.bytes_read(traced.jaxpr, traced.jaxpr.invars[index]):
            raise Rejected("wrong", f"it never reads input {index} ({spec}), and the reference does")


def _require_buffers_fit(program: ProgramSummary, chip: TpuChip) -> None:
    """Reject a plain overflow of VMEM, which the compiler can take minutes to find."""
    for call in program.kernels:
        limit = vmem_limit(call.vmem_limit_bytes, chip)
        if call.buffer_bytes > limit:
            raise overflow("the blocks and scratch alone need", call.buffer_bytes, limit, line_of(call.equation))


def line_of(equation: JaxprEqn) -> int:
    """Return the line of the candidate that made an equation, or 0 if that is not known."""
    return jax_internals.kernel_line(equation.source_info)


def first_kernel_line(program: ProgramSummary) -> int:
    return line_of(program.kernels[0].equation) if program.kernels else 0


def vmem_limit(asked: int | None, chip: TpuChip) -> int:
    """Return the bytes of VMEM that a kernel gets: what it asked for or else the default, up to what the chip has."""
    return min(asked or chip.scoped_vmem_mib * MIB, chip.vmem_mib * MIB)


def overflow(subject: str, needed: int | None, limit: int, line: int = 0) -> Rejected:
    """Return the rejection for too much VMEM. `subject` is the start of a sentence that ends with the amount."""
    amount = f"{needed / MIB:.1f} MiB" if needed else "more than there is"
    diagnosis = KernelDiagnosis(vmem_bytes=needed, vmem_limit_bytes=limit, rule="vmem", advice=advice_on("vmem"))
    if line:
        diagnosis["line"] = line
    return Rejected(
        "invalid",
        f"VMEM overflow: {subject} {amount}, and the limit is {limit / MIB:.0f} MiB; "
        f"use smaller blocks or raise vmem_limit_bytes{line_suffix(line)}",
        **diagnosis,
    )
