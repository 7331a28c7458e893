"""Plain overflows of scalar memory and of main memory. Padding and XLA's temporaries are not counted."""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import Literal

from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.blocks import packed_bytes
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.arrays import is_numeric
from maxagent.judge.worker.tpu.rules import chip
from maxagent.judge.worker.tpu.rules.buffers import buffers_in
from maxagent.judge.worker.tpu.rules.kernel_body import Body
from maxagent.judge.worker.tpu.rules.refusal import refusal
from maxagent.kernels.hardware import TpuChip

_KIB, _GIB = 2**10, 2**30


def check_smem(call: KernelCall, body: Body) -> None:
    """Raise `Rejected` if the kernel's scalars do not fit in the core's scalar memory."""
    needed = sum(buffer.unpadded_bytes for buffer in buffers_in("smem", call, body))
    limit = chip.smem_bytes()
    if needed > limit:
        problem = f"SMEM overflow: the kernel's scalars take {needed // _KIB} KiB, and the chip has {limit // _KIB} KiB"
        fix = "give the large operand a BlockSpec in SMEM with a small block, or leave it in HBM and copy parts of it"
        raise refusal("smem", admission.line_of(call.equation), problem, fix)


def check_hbm(program: ProgramSummary, tpu: TpuChip) -> None:
    """Raise `Rejected` if the arrays of one kernel, or the program's inputs and outputs, do not fit in main memory."""
    if tpu.memory_gib is None:
        return
    for call in program.kernels:
        aliased = set(dict(call.equation.params.get("input_output_aliases", ())).values())
        results = [result for index, result in enumerate(call.equation.outvars) if index not in aliased]
        if (gib := _gib([*call.equation.invars, *results])) > tpu.memory_gib:
            problem = f"HBM overflow: the kernel's arrays take {gib:.1f} GiB, and a device has {tpu.memory_gib:g} GiB"
            fix = "do not expand or repeat arrays for the kernel, or call it on one part at a time"
            raise refusal("hbm", admission.line_of(call.equation), problem, fix)

    jaxpr, capacity = program.traced.jaxpr, tpu.devices * tpu.memory_gib
    read = _variables(atom for equation in jaxprs.live_equations(jaxpr) for atom in equation.invars)
    if (gib := _gib([*read.intersection(jaxpr.invars), *jaxpr.outvars])) > capacity:
        problem = f"HBM overflow: the inputs and outputs take {gib:.1f} GiB, and the target has {capacity:g} GiB"
        raise refusal("hbm", admission.first_kernel_line(program), problem, "choose a smaller shape or a larger target")


def _variables(atoms: Iterable[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _gib(atoms: Iterable[Any]) -> float:
    """The size of these arrays together. One that is passed twice is there once."""
    avals = [variable.aval for variable in _variables(atoms)]
    arrays = [aval for aval in avals if is_numeric(getattr(aval, "dtype", None))]
    return sum(packed_bytes(aval.shape, aval.dtype) for aval in arrays) / _GIB
