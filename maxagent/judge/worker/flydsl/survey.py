"""Summing up a survey, so that a program at a reduced shape can be held against the same program at the full one."""

import hashlib
import math

import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.protocol.flydsl_program import FlydslProgram
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.flydsl.interpreter.machine import Execution
from maxagent.judge.worker.flydsl.interpreter.tally import Direction, Tally
from maxagent.judge.worker.flydsl.ir import Module, Operation

# The interpreter takes roughly this long for an operation of one wave, and for a byte that a lane moves.
_SECONDS_PER_OPERATION, _SECONDS_PER_BYTE = 6e-7, 6e-9

_LOOPS = ("scf.for", "scf.while")
# The operations whose names start so give a kernel its structure, together with its arithmetic on floats.
_STRUCTURAL = (
    *_LOOPS,
    *("rocdl.", "gpu.barrier", "gpu.shuffle"),
    *("llvm.load", "llvm.store", "llvm.atomic", "llvm.inline", "llvm.fence"),
)
_WAIT_ATTRIBUTES = ("bitfield", "count", "asm_string")


def summarise_survey(
    program: FlydslProgram, modules: list[Module], survey: Execution, signature: Signature
) -> SurveySummary:
    """Sum up a survey of these `modules`, which are the program's calls."""
    tallies = survey.tallies
    operations = [op for module in modules for op in module.walk()]
    loops = [op for op in operations if op.name in _LOOPS]

    def share(direction: Direction, buffer: int) -> float:
        moved = sum(tally.for_whole_launch(tally.moved[direction, buffer]) for tally in tallies)
        return moved / max(program.buffers[buffer], 1)

    is_single_launch = len(program.steps) == len(tallies) == 1
    has_atomics = any(tally.counts.global_atomic_bytes for tally in tallies)
    return SurveySummary(
        structure=_structure_digest(operations),
        grids=[size for tally in tallies for size in tally.launch.grid],
        trips=[max((tally.most_trips[loop] for tally in tallies), default=0) for loop in loops],
        tile=_first_workgroups_tile(program, tallies, signature),
        flops=sum(tally.for_whole_launch(tally.counts.flops) for tally in tallies),
        read_shares=[share("read", number) for number in range(len(signature.inputs))],
        written_shares=[share("written", address.buffer) for address in program.outputs],
        can_be_sampled=is_single_launch and not has_atomics,
        seconds=sum(map(_interpretation_seconds, tallies)),
    )


def _interpretation_seconds(tally: Tally) -> float:
    counts = tally.counts
    moved_bytes = WAVE_LANES * (counts.lds_access_bytes + counts.global_load_bytes + counts.global_write_bytes)
    return tally.for_whole_launch(_SECONDS_PER_OPERATION * counts.operations + _SECONDS_PER_BYTE * moved_bytes)


def _structure_digest(operations: list[Operation]) -> str:
    """A digest of each structural operation's name and result types, and of what it waits for."""
    descriptions = [
        (op.name, *op.result_types, *map(op.attributes.get, _WAIT_ATTRIBUTES))
        for op in operations
        if op.name.startswith(_STRUCTURAL) or _is_float_arithmetic(op)
    ]
    return hashlib.sha256(repr(descriptions).encode()).hexdigest()


def _is_float_arithmetic(op: Operation) -> bool:
    return op.name.startswith(("arith.", "math.")) and any("f" in operand_type for operand_type in op.operand_types)


def _first_workgroups_tile(program: FlydslProgram, tallies: list[Tally], signature: Signature) -> list[int]:
    """How much of each axis of the first output the first workgroup writes."""
    address, spec = program.outputs[0], signature.outputs[0]
    if not spec.shape:
        return []
    writes = [offsets.reshape(-1) for tally in tallies for offsets in tally.first_workgroup_writes[address.buffer]]
    byte_offsets = np.concatenate(writes) if writes else np.zeros(0, int)
    elements = (byte_offsets - address.offset) // spec.numpy_dtype.itemsize
    elements = elements[(elements >= 0) & (elements < math.prod(spec.shape))]
    return [len(np.unique(indices)) for indices in np.unravel_index(elements, spec.shape)]
