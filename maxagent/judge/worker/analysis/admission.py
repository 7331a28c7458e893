"""What a traced candidate must satisfy before it is compiled."""

from collections.abc import Sequence
from pathlib import Path

from jax.extend.core import ClosedJaxpr

from maxagent.judge.protocol.advice import rule_behind
from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Signature, Task
from maxagent.judge.worker.analysis import work
from maxagent.judge.worker.analysis.known_values import KnownArray
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.jaxpr import jax_internals, jaxprs
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.jaxpr.serialisation import KERNEL_FILE, read_program
from maxagent.kernels.hardware import TpuChip

MIB = 2**20
_MOST_CONSTANT_BYTES = 16 * MIB  # Beyond the reference's own: room for masks and tables.


def load(
    file: Path, task: Task, signature: Signature, platform: Platform, inputs: Sequence[KnownArray]
) -> ProgramSummary:
    """Read an exported program, and check it afresh: the process that wrote it had imported the candidate."""
    with stage("loading the traced program", "unverified"):
        return admit(read_program(file, platform.name), task, signature, platform, inputs)


def admit(
    traced: ClosedJaxpr, task: Task, signature: Signature, platform: Platform, inputs: Sequence[KnownArray] = ()
) -> ProgramSummary:
    names = {equation.primitive.name for equation in jaxprs.all_equations(traced.jaxpr)}
    if any("callback" in name and "debug" not in name for name in names):
        raise Rejected("invalid", "the kernel calls back into Python; all its work must be in the traced program")
    if "ffi_call" in names:
        raise Rejected("invalid", "the kernel calls native code; all its work must be in the traced program")
    constant_bytes = sum(array.nbytes for array in jaxprs.constants(traced))
    if constant_bytes > task.constant_bytes + _MOST_CONSTANT_BYTES:
        raise Rejected(
            "invalid",
            f"the program holds {constant_bytes / MIB:.0f} MiB of constants, and the limit is "
            f"{_MOST_CONSTANT_BYTES // MIB} MiB more than the reference; compute them in the program",
        )
    signature.require_outputs(jaxprs.output_specs(traced))
    for index in task.used_inputs:
        # Not every integer input can be varied, and then no output need show that it is ignored.
        if not signature.inputs[index].is_float and not work.bytes_read(traced.jaxpr, traced.jaxpr.invars[index]):
            raise Rejected("wrong", f"it never reads input {index} ({signature.inputs[index]}), and the reference does")
    program = summarise(traced, inputs)
    for call in program.kernels:
        if call.fault:
            raise Rejected("wrong", call.fault, line=line_of(call.equation) or None)
    if isinstance(platform.chip, TpuChip):
        _refuse_plain_overflow(program, platform.chip)
    return program


def line_of(equation: jaxprs.JaxprEqn) -> int:
    return jax_internals.line_in(KERNEL_FILE, equation.source_info)


def first_kernel_line(program: ProgramSummary) -> int:
    return line_of(program.kernels[0].equation) if program.kernels else 0


def vmem_limit(asked: int | None, chip: TpuChip) -> int:
    return min(asked or chip.scoped_vmem_mib * MIB, chip.vmem_mib * MIB)


def _refuse_plain_overflow(program: ProgramSummary, chip: TpuChip) -> None:
    """The compiler can take minutes to find this out."""
    for call in program.kernels:
        if call.buffer_bytes > (limit := vmem_limit(call.vmem_limit_bytes, chip)):
            raise overflow("the blocks and scratch alone need", call.buffer_bytes, limit, line_of(call.equation))


def overflow(subject: str, needed: int | None, limit: int, line: int = 0) -> Rejected:
    amount = f"{needed / MIB:.1f} MiB" if needed else "more than there is"
    place = f" ({KERNEL_FILE}, line {line})" if line else ""
    facts: KernelDiagnosis = {"vmem_bytes": needed, "vmem_limit_bytes": limit, **rule_behind("memory space vmem")}
    if line:
        facts["line"] = line
    return Rejected(
        "invalid",
        f"VMEM overflow: {subject} {amount}, and the limit is {limit / MIB:.0f} MiB; "
        f"use smaller blocks or raise vmem_limit_bytes{place}",
        **facts,
    )
