"""What a TPU's compiler would refuse in a program that JAX lowers without complaint.

The rules describe the Mosaic that goes with the JAX that we support, which takes much that older ones refused. Where
the evidence is mixed they accept, since a false rejection hides a good kernel from its author and from the search.
"""

from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.tpu.rules import dtypes, indexing, layouts, memory, vmem
from maxagent.judge.worker.tpu.rules.dataflow import bodies_of
from maxagent.kernels.hardware import TpuChip


def enforce(program: ProgramSummary, chip: TpuChip) -> int | None:
    """The most VMEM that a kernel needs, or None without kernels. Raises `Rejected` for the first broken rule.

    It must be called inside `jaxprs.as_chip`.
    """
    needs = []
    for call in program.kernels:
        needs.append(0)
        for body in bodies_of(call):
            for operation in body.all_operations():
                dtypes.check(operation)
                layouts.check(operation)
                indexing.check(operation)
            memory.check_smem(call, body)
            needs.append(vmem.checked_bytes(call, body, chip))
    memory.check_hbm(program, chip)
    return max(needs, default=None)
