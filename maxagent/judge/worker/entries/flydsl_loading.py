"""What the children that work on a recorded FlyDSL program share. A candidate wrote its file, so it is checked."""

from pathlib import Path

from maxagent.judge.protocol.flydsl_program import Fill, FlydslProgram
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Signature
from maxagent.judge.worker.flydsl.compiled import LoweredProgram
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.flydsl.interpreter.findings import Findings
from maxagent.kernels.hardware import AmdChip

_MAX_SCRATCH_BYTES = 8 * 2**30


def amd_chip_of(platform: Platform) -> AmdChip:
    """The platform's chip, which for a FlyDSL child is always AMD's."""
    assert isinstance(platform.chip, AmdChip)
    return platform.chip


def load(file: Path, signature: Signature, chip: AmdChip) -> LoweredProgram:
    """Read a recorded program, and lower it for the chip. Raises `Rejected` unless it fits the signature."""
    with stage("loading the traced program", "unverified", chip):
        program = FlydslProgram.model_validate_json(file.read_bytes())
        if not _has_tensors_of(program, signature):
            raise ValueError("its tensors are not the workload's")
    if any(isinstance(step, Fill) and step.buffer < len(signature.inputs) for step in program.steps):
        raise Rejected("wrong", "it overwrites an input")
    if sum(program.buffers) > signature.nbytes + _MAX_SCRATCH_BYTES:
        raise Rejected("invalid", f"it allocates more than {_MAX_SCRATCH_BYTES // 2**30} GiB of scratch tensors")
    if not program.calls:
        raise Rejected(
            "invalid", "workload() launches no FlyDSL kernel; on this target it must call a @flyc.jit function"
        )
    with stage("compile", "invalid", chip):
        return LoweredProgram(program, chip)


def _has_tensors_of(program: FlydslProgram, signature: Signature) -> bool:
    """Whether the first buffers have the inputs' sizes, and each output lies inside its buffer."""
    input_sizes = [spec.nbytes for spec in signature.inputs]
    if program.buffers[: len(input_sizes)] != input_sizes:
        return False
    outputs = zip(program.outputs, signature.outputs, strict=True)
    return all(address.offset + spec.nbytes <= program.buffers[address.buffer] for address, spec in outputs)


def reject_errors(findings: Findings) -> None:
    """Raise `Rejected` for the first error that the interpreter has found, if there is one."""
    if errors := findings.of("error"):
        raise Rejected("wrong", str(errors[0]), rule=errors[0].kind, line=errors[0].line or None)
