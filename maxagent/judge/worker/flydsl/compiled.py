"""A recorded program once the real compiler has been over it, and the checks on what came out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maxagent.judge.cost_model.amd import isa, timing
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.flydsl_program import FlydslProgram
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.flydsl import internals
from maxagent.judge.worker.flydsl.interpreter.control import require_known
from maxagent.judge.worker.flydsl.interpreter.machine import Execution, RunOptions, execute
from maxagent.judge.worker.flydsl.interpreter.tally import Tally
from maxagent.judge.worker.flydsl.ir import Module
from maxagent.kernels.hardware import AmdChip

SURVEY = RunOptions(garbage=0, sample=4096, survey=True)
_STAND_IN_ELEMENTS = 2**16


class LoweredProgram:
    """A program whose calls are lowered as far as the interpreter needs. Raises `Unsupported` if it cannot run them."""

    def __init__(self, program: FlydslProgram, chip: AmdChip) -> None:
        internals.choose_architecture(chip.architecture)
        self.program, self.chip = program, chip
        self.compilations = [internals.Compilation(call) for call in program.calls]
        self.modules: list[Module] = [compilation.lowered for compilation in self.compilations]
        for module in self.modules:
            require_known(module)

    def run(self, inputs: Sequence[np.ndarray], options: RunOptions, modules: Sequence[Module] = ()) -> Execution:
        """Interpret the program. If `modules` are given, they run in place of its own."""
        input_bytes = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in inputs]
        return execute(self.program, modules or self.modules, input_bytes, self.chip.architecture, options)

    def assemble(self) -> list[dict[str, isa.AssembledKernel]]:
        """Finish compiling, and return each call's kernels by name. It can be done only once."""
        return [isa.read_kernels(compilation.assembly()) for compilation in self.compilations]


def stand_in(spec: ArraySpec) -> np.ndarray:
    """Some noise for an input whose values do not steer the kernel. The interpreter repeats it to the input's size."""
    count = min(math.prod(spec.shape), _STAND_IN_ELEMENTS)
    return np.random.default_rng(0).standard_normal(count).astype(spec.numpy_dtype)


@dataclass(frozen=True)
class CompiledLaunch:
    """One launch, with its kernel's assembly and the survey's count of what it does."""

    kernel: isa.AssembledKernel
    tally: Tally

    @property
    def lds_bytes(self) -> int:
        return max(self.kernel.lds_bytes, self.tally.launch.lds_bytes)


def launches(assembled: list[dict[str, isa.AssembledKernel]], survey: Execution, chip: AmdChip) -> list[CompiledLaunch]:
    """Pair each surveyed launch with its assembly.

    Raises `Rejected` for one that the chip would refuse, or from which the compiler has dropped work.
    """
    compiled_launches = [
        CompiledLaunch(kernels[tally.launch.kernel_name], tally)
        for kernels, tallies in zip(assembled, survey.tallies_by_call, strict=True)
        for tally in tallies
    ]
    for compiled_launch in compiled_launches:
        _require_fit(compiled_launch, chip)
        _require_complete_assembly(compiled_launch)
    return compiled_launches


def _require_fit(compiled_launch: CompiledLaunch, chip: AmdChip) -> None:
    kernel, launch = compiled_launch.kernel, compiled_launch.tally.launch
    if compiled_launch.lds_bytes > 1024 * chip.lds_kib:
        raise lds_overflow(compiled_launch.lds_bytes, chip)
    has_enough_registers = timing.resident_workgroups(kernel, launch.waves, lds_bytes=0, chip=chip) > 0
    if launch.threads > kernel.most_threads or not has_enough_registers:
        reason = (
            f"{launch.kernel_name} is launched with {launch.threads} threads, "
            f"and was compiled for {kernel.most_threads}; give it known_block_size"
        )
        raise Rejected("invalid", reason, stage="compile")


def _require_complete_assembly(compiled_launch: CompiledLaunch) -> None:
    code, tally = compiled_launch.kernel.code, compiled_launch.tally
    lacks_stores = tally.counts.global_write_bytes > 0 and not code.count("store")
    lacks_mfmas = tally.counts.mfmas > 0 and not code.count("mfma")
    if lacks_stores or lacks_mfmas:
        raise miscompiled(f"the assembly of {tally.launch.kernel_name} lacks its stores or its MFMAs")


def lds_overflow(nbytes: int, chip: AmdChip) -> Rejected:
    """The rejection of a kernel that needs more LDS than the chip has."""
    return Rejected(
        "invalid",
        f"it needs {nbytes / 1024:g} KiB of LDS, and a workgroup has {chip.lds_kib} KiB",
        stage="compile",
        rule="lds",
        advice="Use smaller tiles, or fewer stages.",
    )


def miscompiled(evidence: str) -> Rejected:
    """The rejection of a kernel that the compiler did not translate whole."""
    return Rejected(
        "invalid",
        f"the compiler left out part of the kernel: {evidence}",
        stage="compile",
        rule="miscompile",
        advice="tanh, tan and atan need ROCm's device libraries. Write them with exp2, or see `maxagent doctor`.",
    )
