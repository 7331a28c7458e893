"""A kernel cut down to where it stores in global memory, so that all of a large launch's workgroups can be run."""

import dataclasses

from maxagent.judge.worker.flydsl.interpreter.control import TERMINATORS
from maxagent.judge.worker.flydsl.ir import GLOBAL, LDS, Block, Module, Operation, address_space


def stores_only(module: Module) -> Module | None:
    """A module whose kernels only store zeros to the same addresses.

    It is None if those addresses depend on LDS, which needs the whole kernel.
    """
    kernels = {name: _pruned(_storing_zeros(kernel), needed=set()) for name, kernel in module.kernels.items()}
    operations = [op for kernel in kernels.values() for op in kernel.walk()]
    if any(address_space(operand_type) == LDS for op in operations for operand_type in op.operand_types):
        return None
    return dataclasses.replace(module, kernels=kernels)


def _is_global_store(op: Operation) -> bool:
    if op.name == "llvm.store":
        return address_space(op.operand_types[1]) == GLOBAL
    return op.name == "rocdl.raw.ptr.buffer.store"


def _storing_zeros(block: Block) -> Block:
    """The block with zeros in place of each value that it stores."""
    operations = []
    for op in block.operations:
        if not _is_global_store(op):
            operations.append(dataclasses.replace(op, regions=tuple(map(_storing_zeros, op.regions))))
            continue
        stored, *address = op.operands
        zeros = -1 - stored  # No other value has a negative number.
        make_zeros = Operation(
            "llvm.mlir.zero",
            operands=(),
            operand_types=(),
            results=(zeros,),
            result_types=op.operand_types[:1],
            attributes={},
            regions=(),
            line=op.line,
        )
        operations += [make_zeros, dataclasses.replace(op, operands=(zeros, *address))]
    return dataclasses.replace(block, operations=tuple(operations))


def _pruned(block: Block, needed: set[int]) -> Block:
    """The block without the operations that no store needs. The values that the rest use are added to `needed`.

    A loop that stays keeps all the values that it carries.
    """
    kept = []
    for op in reversed(block.operations):
        holds_store = any(map(_is_global_store, op.walk()))
        if holds_store or op.name in TERMINATORS or needed.intersection(op.results):
            needed.update(op.operands)
            kept.append(dataclasses.replace(op, regions=tuple(_pruned(region, needed) for region in op.regions)))
    return dataclasses.replace(block, operations=tuple(reversed(kept)))
