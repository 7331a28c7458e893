"""What the race checks need to know about a kernel's code, from where its values come from."""

import functools
from collections.abc import Iterator
from typing import Literal

from maxagent.judge.worker.flydsl.ir import LDS, Block, Operation, address_space

PointerOrigin = Literal["array", "integer", "unknown"]

_ORIGINS: dict[str, PointerOrigin] = {"llvm.mlir.addressof": "array", "llvm.inttoptr": "integer"}
# These only give registers another name, so they compile to nothing.
_RENAMINGS = {
    *(f"vector.{name}" for name in ("bitcast", "extract", "extract_strided_slice", "from_elements", "shuffle")),
    *("vector.insert", "vector.insert_strided_slice", "vector.to_elements", "arith.bitcast", "llvm.bitcast"),
}
_ADDRESS_OPERATIONS = ("arith.constant", "llvm.getelementptr", "llvm.mlir.addressof")
_SHUFFLES_OF_A_REDUCTION = 6  # A reduction over the 64 lanes of a wave takes this many.
_MOST_BROADCAST_BYTES = 8


@functools.cache
def pointer_origins(kernel: Block) -> dict[Operation, PointerOrigin]:
    """For each operation on a pointer to LDS, what that pointer is an offset from."""
    definitions = {number: op for op in kernel.walk() for number in op.results}
    origins: dict[Operation, PointerOrigin] = {}
    for op in kernel.walk():
        for number, operand_type in zip(op.operands, op.operand_types, strict=True):
            if address_space(operand_type) == LDS:
                source = definitions.get(number)
                while source and source.name == "llvm.getelementptr":
                    source = definitions.get(source.operands[0])
                origins[op] = _ORIGINS.get(source.name, "unknown") if source else "unknown"
    return origins


@functools.cache
def uses_of_lds_loads(kernel: Block) -> dict[Operation, set[Operation]]:
    """For each operation that needs what loads from LDS return, those loads."""
    loads_behind: dict[int, set[Operation]] = {}  # The keys are values that are loaded, or renamed from loaded ones.
    uses = {}
    for op in kernel.walk():
        loads = {load for number in op.operands for load in loads_behind.get(number, ())}
        if op.name in _RENAMINGS:
            loads_behind.update(dict.fromkeys(op.results, loads))
            continue
        if loads:
            uses[op] = loads
        if op in pointer_origins(kernel) and op.name != "llvm.getelementptr":
            loads_behind.update({number: {op} for number in op.results})
    return uses


@functools.cache
def tolerated_races(kernel: Block) -> set[tuple[Operation, Operation]]:
    """The pairs of a load and a later store whose race is tolerated, since AMD's own block reductions have it.

    Every wave loads a word as the first thing after a barrier, and one overwrites it with a reduction of values that
    depend on that word. No compiler can bring the store forward, so the others would have to stall for all that time.
    """
    blocks = [kernel, *(region for op in kernel.walk() for region in op.regions)]
    return {
        (load, store)
        for block in blocks
        for position, load in _first_loads_after_barriers(block)
        for store in _stores_of_a_reduction(load, block.operations[position + 1 :])
    }


def _first_loads_after_barriers(block: Block) -> Iterator[tuple[int, Operation]]:
    """The small loads from LDS that follow a barrier with only their address in between, each after its position."""
    follows_barrier = False
    for position, op in enumerate(block.operations):
        is_lds_load = op.name == "llvm.load" and address_space(op.operand_types[0]) == LDS
        if follows_barrier and is_lds_load and op.type.nbytes <= _MOST_BROADCAST_BYTES:
            yield position, op
        if op.name not in _ADDRESS_OPERATIONS:
            follows_barrier = op.name == "gpu.barrier"


def _stores_of_a_reduction(load: Operation, later: tuple[Operation, ...]) -> Iterator[Operation]:
    """The stores before the next barrier whose values depend on the load through a whole reduction's shuffles."""
    shuffles = dict.fromkeys(load.results, 0)  # For each value that depends on the load, the longest chain of them.
    for outer in later:
        _, *nested = outer.walk()
        if any(op.name == "gpu.barrier" for op in (outer, *nested)):
            return
        for op in (*nested, outer):  # The results of a branch or loop depend on what its regions yield.
            if op.name == "llvm.store" and shuffles.get(op.operands[0], 0) >= _SHUFFLES_OF_A_REDUCTION:
                yield op
            yielded = [
                number for region in op.regions if region.operations for number in region.operations[-1].operands
            ]
            chains = [shuffles[number] for number in (*op.operands, *yielded) if number in shuffles]
            if chains:
                longest = max(chains) + 1 if op.name == "gpu.shuffle" else max(chains)
                shuffles.update(dict.fromkeys(op.results, longest))
