"""A recorded program once the real compiler has been over it, and the checks on what came out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maxagent.judge.cost_model.amd import isa, timing
from maxagent.judge.cost_model.amd.tally import Tally
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.flydsl_program import FlydslProgram
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.flydsl import internals
from maxagent.judge.worker.flydsl.interpreter.control import require_known
from maxagent.judge.worker.flydsl.interpreter.machine import Execution, RunOptions, execute
from maxagent.judge.worker.flydsl.ir import Module
from maxagent.kernels.hardware import AmdChip

SURVEY = RunOptions(garbage=0, sample=4096, survey=True)
_STAND_IN_ELEMENTS = 2**16


class LoweredProgram:
    def __init__(self, program: FlydslProgram, chip: AmdChip) -> None:
        internals.choose_architecture(chip.architecture)
        self.program, self.chip = program, chip
        self.compilations = [internals.Compilation(call) for call in program.calls]
        self.modules: list[Module] = [one.lowered for one in self.compilations]
        for module in self.modules:
            require_known(module)

    def run(self, inputs: Sequence[np.ndarray], mode: RunOptions, modules: Sequence[Module] = ()) -> Execution:
        """`modules` run in place of its own."""
        raw = [np.ascontiguousarray(one).reshape(-1).view(np.uint8) for one in inputs]
        return execute(self.program, modules or self.modules, raw, self.chip.architecture, mode)

    def assemble(self) -> list[dict[str, isa.Kernel]]:
        """Each call's kernels."""
        return [isa.read_kernels(one.assembly()) for one in self.compilations]


def stand_in(spec: ArraySpec) -> np.ndarray:
    """For an input that does not steer the kernel: some noise, which the interpreter repeats."""
    count = min(int(np.prod(spec.shape)), _STAND_IN_ELEMENTS)
    return np.random.default_rng(0).standard_normal(count).astype(spec.numpy_dtype)


@dataclass(frozen=True)
class CompiledLaunch:
    kernel: isa.Kernel
    tally: Tally

    @property
    def lds_bytes(self) -> int:
        return max(self.kernel.lds_bytes, self.tally.lds_bytes)


def launches(assembled: list[dict[str, isa.Kernel]], survey: Execution, chip: AmdChip) -> list[CompiledLaunch]:
    """Raises `Rejected` for one that the chip would refuse, or that the compiler has emptied."""
    pairs = zip(assembled, survey.tallies, strict=True)
    found = [CompiledLaunch(kernels[tally.kernel], tally) for kernels, tallies in pairs for tally in tallies]
    for one in found:
        kernel, tally = one.kernel, one.tally
        if one.lds_bytes > 1024 * chip.lds_kib:
            raise lds_overflow(one.lds_bytes, chip)
        threads = int(np.prod(tally.block))
        if threads > kernel.most_threads or not timing.resident_workgroups(kernel, tally.waves, 0, chip):
            reason = f"{tally.kernel} is launched with {threads} threads, and was compiled for {kernel.most_threads}"
            raise Rejected("invalid", f"{reason}; give it known_block_size", stage="compile")
        stores = tally.counts["global store"] + tally.counts["global atomic"]
        if (stores and not kernel.code.count("store")) or (tally.counts["mfma"] and not kernel.code.count("mfma")):
            raise miscompiled(f"the assembly of {tally.kernel} lacks its stores or its MFMAs")
    return found


def lds_overflow(nbytes: int, chip: AmdChip) -> Rejected:
    return Rejected(
        "invalid",
        f"it needs {nbytes / 1024:g} KiB of LDS, and a workgroup has {chip.lds_kib} KiB",
        stage="compile",
        rule="lds",
        advice="Use smaller tiles, or fewer stages.",
    )


def miscompiled(sign: str) -> Rejected:
    return Rejected(
        "invalid",
        f"the compiler left out part of the kernel: {sign}",
        stage="compile",
        rule="miscompile",
        advice="tanh, tan and atan need ROCm's device libraries. Write them with exp2, or see `maxagent doctor`.",
    )
