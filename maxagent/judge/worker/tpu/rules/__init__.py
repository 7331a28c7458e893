"""What a TPU's compiler would refuse in a program that JAX lowers without complaint.

The rules describe the Mosaic that goes with the JAX that we support, which takes much that older ones refused. Where
the evidence is mixed they accept, since a false rejection hides a good kernel from its author and from the search.

`kernel_body` reads a kernel. `dtypes`, `layouts` and `indexing` check each of its operations, and `vmem` and `memory`
check that it fits.
"""

from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.tpu.rules import dtypes, indexing, layouts, memory, vmem
from maxagent.judge.worker.tpu.rules.kernel_body import bodies_of
from maxagent.kernels.hardware import TpuChip


def enforce(program: ProgramSummary, chip: TpuChip) -> int | None:
    """Raise `Rejected` for the first rule that the program breaks. It must be called inside `jaxprs.as_chip`.

    Returns the most bytes of VMEM that any of its kernels needs, or None if it has no kernels.
    """
    most_vmem_bytes = 0
    for call in program.kernels:
        for body in bodies_of(call):
            for operation in body.all_operations():
                dtypes.check(operation)
                layouts.check(operation)
                indexing.check(operation)
            memory.check_smem(call, body)
            most_vmem_bytes = max(most_vmem_bytes, vmem.checked_bytes(call, body, chip))
    memory.check_hbm(program, chip)
    return most_vmem_bytes if program.kernels else None
