"""What the race checks need to know about a kernel's code, from where its values come from."""

import functools
from collections.abc import Iterator
from typing import Literal

from maxagent.judge.worker.flydsl.ir import LDS, Block, Operation, address_space

PointerOrigin = Literal["array", "integer", "unknown"]

_RENAMINGS = {
    *(f"vector.{name}" for name in ("bitcast", "extract", "extract_strided_slice", "from_elements", "shuffle")),
    *("vector.insert", "vector.insert_strided_slice", "vector.to_elements", "arith.bitcast", "llvm.bitcast"),
}
_LEAST_SHUFFLES = 6  # A reduction over a wave.
_MOST_BYTES = 8


@functools.cache
def pointer_origins(kernel: Block) -> dict[Operation, PointerOrigin]:
    """For each operation on a pointer to LDS, what that pointer is an offset from."""
    definitions = {number: op for op in kernel.walk() for number in op.results}
    origins: dict[Operation, PointerOrigin] = {}
    known: dict[str, PointerOrigin] = {"llvm.mlir.addressof": "array", "llvm.inttoptr": "integer"}
    for op in kernel.walk():
        for number, kind in zip(op.operands, op.operand_types, strict=True):
            if address_space(kind) == LDS:
                source = definitions.get(number)
                while source and source.name == "llvm.getelementptr":
                    source = definitions.get(source.operands[0])
                origins[op] = known.get(source.name, "unknown") if source else "unknown"
    return origins


@functools.cache
def uses_of_lds_loads(kernel: Block) -> dict[Operation, set[Operation]]:
    """The operations that need what loads from LDS return, with those loads. Renaming a register needs nothing."""
    sources: dict[int, set[Operation]] = {}
    uses = {}
    for op in kernel.walk():
        loads = {load for number in op.operands for load in sources.get(number, ())}
        if op.name in _RENAMINGS:
            sources.update(dict.fromkeys(op.results, loads))
            continue
        if loads:
            uses[op] = loads
        if op in pointer_origins(kernel) and op.name != "llvm.getelementptr":
            sources.update({number: {op} for number in op.results})
    return uses


@functools.cache
def reused_broadcasts(kernel: Block) -> set[tuple[Operation, Operation]]:
    """The pairs of a load and a later store whose race is tolerated, since AMD's own block reductions have it.

    Every wave loads a word as the first thing after a barrier, and one overwrites it with a reduction of values that
    depend on that word. No compiler can bring the store forward, so the others would have to stall for all that time.
    """
    blocks = [kernel, *(region for op in kernel.walk() for region in op.regions)]
    return {
        (load, store)
        for block in blocks
        for place, load in _first_loads(block)
        for store in _stores_of_a_reduction(load, block.operations[place + 1 :])
    }


def _first_loads(block: Block) -> Iterator[tuple[int, Operation]]:
    """The small loads from LDS that follow a barrier with only their address between, and their places."""
    follows_barrier = False
    for place, op in enumerate(block.operations):
        is_lds_load = op.name == "llvm.load" and address_space(op.operand_types[0]) == LDS
        if follows_barrier and is_lds_load and op.type.nbytes <= _MOST_BYTES:
            yield place, op
        if op.name not in ("arith.constant", "llvm.getelementptr", "llvm.mlir.addressof"):
            follows_barrier = op.name == "gpu.barrier"


def _stores_of_a_reduction(load: Operation, later: tuple[Operation, ...]) -> Iterator[Operation]:
    shuffles = dict.fromkeys(load.results, 0)  # For each value that depends on the load, the longest chain of them.
    for outer in later:
        inner = [op for region in outer.regions for op in region.walk()]
        if any(op.name == "gpu.barrier" for op in (outer, *inner)):
            return
        for op in (*inner, outer):
            if op.name == "llvm.store" and shuffles.get(op.operands[0], 0) >= _LEAST_SHUFFLES:
                yield op
            yielded = (number for region in op.regions for end in region.operations[-1:] for number in end.operands)
            if chains := [shuffles[number] for number in (*op.operands, *yielded) if number in shuffles]:
                shuffles.update(dict.fromkeys(op.results, max(chains) + (op.name == "gpu.shuffle")))
