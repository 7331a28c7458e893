"""A program's shape and work, in brief, by which a run at a reduced shape is held against the full one."""

import hashlib
import math

import numpy as np

from maxagent.judge.protocol.flydsl_program import FlydslProgram
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.flydsl.interpreter.machine import Execution
from maxagent.judge.worker.flydsl.ir import Module, Operation

# The interpreter's rough pace: for an operation of one wave, and for a byte that a lane moves.
_SECONDS_PER_OPERATION, _SECONDS_PER_BYTE = 6e-7, 6e-9


def summarise_survey(
    program: FlydslProgram, modules: list[Module], survey: Execution, signature: Signature
) -> SurveySummary:
    launches, operations = survey.launches, [op for module in modules for op in module.walk()]

    def share(verb: str, buffer: int) -> float:
        return sum(one.total(one.moved[verb, buffer]) for one in launches) / max(program.buffers[buffer], 1)

    def total(*names: str) -> float:
        return sum(one.total(one.counts[name]) for one in launches for name in names)

    moved = 64 * total(*(f"{space} {verb}" for space in ("lds", "global") for verb in ("load", "store", "atomic")))
    return SurveySummary(
        structure=hashlib.sha256(repr([_essence(op) for op in operations if _matters(op)]).encode()).hexdigest(),
        grids=[size for one in launches for size in one.grid],
        trips=[max((one.trips[op] for one in launches), default=0) for op in operations if _is_loop(op)],
        tile=_tile(program, survey, signature),
        flops=total("flops"),
        read_shares=[share("read", number) for number in range(len(signature.inputs))],
        written_shares=[share("written", address.buffer) for address in program.outputs],
        can_be_sampled=len(program.steps) == len(launches) == 1 and not total("global atomic"),
        seconds=_SECONDS_PER_OPERATION * total("operations") + _SECONDS_PER_BYTE * moved,
    )


def _is_loop(op: Operation) -> bool:
    return op.name in ("scf.for", "scf.while")


def _matters(op: Operation) -> bool:
    is_float_arithmetic = op.name.startswith(("arith.", "math.")) and any("f" in kind for kind in op.operand_types)
    return is_float_arithmetic or op.name.startswith(
        (
            "rocdl.",
            "scf.for",
            "scf.while",
            "gpu.barrier",
            "gpu.shuffle",
            "llvm.load",
            "llvm.store",
            "llvm.atomic",
            "llvm.inline",
            "llvm.fence",
        )
    )


def _essence(op: Operation) -> tuple[str | None, ...]:
    what_it_waits_for = (op.attributes.get(name) for name in ("bitfield", "count", "asm_string"))
    return op.name, *op.result_types, *what_it_waits_for


def _tile(program: FlydslProgram, survey: Execution, signature: Signature) -> list[int]:
    address, spec = program.outputs[0], signature.outputs[0]
    stores = [part.reshape(-1) for one in survey.launches for part in one.tile[address.buffer]]
    elements = (np.concatenate([np.zeros(0, int), *stores]) - address.offset) // spec.numpy_dtype.itemsize
    elements = elements[(elements >= 0) & (elements < math.prod(spec.shape))]
    return [len(np.unique(axis)) for axis in np.unravel_index(elements, spec.shape)] if spec.shape else []
