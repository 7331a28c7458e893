"""A kernel cut down to where it stores in global memory, so that all of a large launch's workgroups can be run."""

import dataclasses

from maxagent.judge.worker.flydsl.interpreter.control import ENDINGS
from maxagent.judge.worker.flydsl.ir import GLOBAL, LDS, Block, Module, Operation, address_space


def stores_only(module: Module) -> Module | None:
    """Its kernels store zeros in the same places. None if those places depend on LDS, which needs the whole kernel."""
    kernels = {name: _pruned(_storing_zeros(kernel)) for name, kernel in module.kernels.items()}
    kinds = (kind for kernel in kernels.values() for op in kernel.walk() for kind in op.operand_types)
    return None if any(address_space(kind) == LDS for kind in kinds) else dataclasses.replace(module, kernels=kernels)


def _is_global_store(op: Operation) -> bool:
    if op.name == "llvm.store":
        return address_space(op.operand_types[1]) == GLOBAL
    return op.name == "rocdl.raw.ptr.buffer.store"


def _storing_zeros(block: Block) -> Block:
    operations = []
    for op in block.operations:
        if _is_global_store(op):
            zeros = -1 - op.operands[0]  # No value has a negative number.
            operations.append(Operation("llvm.mlir.zero", (), (), (zeros,), op.operand_types[:1], {}, (), op.line))
            operations.append(dataclasses.replace(op, operands=(zeros, *op.operands[1:])))
        else:
            operations.append(dataclasses.replace(op, regions=tuple(map(_storing_zeros, op.regions))))
    return dataclasses.replace(block, operations=tuple(operations))


def _pruned(kernel: Block) -> Block:
    """Without the operations that no store needs. A loop that stays keeps all the values that it carries."""
    needed: set[int] = set()

    def prune(block: Block) -> Block:
        kept = []
        for op in reversed(block.operations):
            stores = _is_global_store(op) or any(
                _is_global_store(inner) for part in op.regions for inner in part.walk()
            )
            if stores or op.name in ENDINGS or needed.intersection(op.results):
                needed.update(op.operands)
                kept.append(dataclasses.replace(op, regions=tuple(map(prune, op.regions))))
        return dataclasses.replace(block, operations=tuple(reversed(kept)))

    return prune(kernel)
