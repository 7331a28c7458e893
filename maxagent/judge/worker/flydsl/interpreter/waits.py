"""The operations that wait for memory, with the waits that LLVM adds at fences and barriers on gfx942 and gfx950."""

import re
from collections.abc import Callable

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.in_flight import InFlight
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation

_RELEASING_ORDERINGS = 5, 6, 7  # release, acq_rel and seq_cst.
_NARROW_SCOPES = "singlethread", "wavefront"

_Wait = Callable[[InFlight, np.ndarray, Operation], None]


def assembly_lines(op: Operation) -> list[str]:
    lines = op.attributes["asm_string"][1:-1].replace("\\09", " ").split("\\0A")
    return [" ".join(line.split()) for line in lines if line.strip()]


def _handler(wait: _Wait) -> Handler:
    def handle(waves: Waves, op: Operation, *operands: np.ndarray) -> None:
        if in_flight := waves.batch.in_flight:
            in_flight.fix_order()
            wait(in_flight, waves.executing(), op)

    return handle


def _wait_by_bits(in_flight: InFlight, waves: np.ndarray, bits: int) -> None:
    in_flight.copies.wait(waves, (bits & 0xF) | (bits >> 10 & 0x30))
    in_flight.wait_for_lds(waves, bits >> 8 & 0xF)


def _wait_in_assembly(in_flight: InFlight, waves: np.ndarray, lines: list[str]) -> None:
    counters = {"vmcnt": in_flight.copies.wait, "lgkmcnt": in_flight.wait_for_lds}
    for line in lines:
        if bits := re.fullmatch(r"s_waitcnt (\w+)", line):
            _wait_by_bits(in_flight, waves, int(bits[1], 0))
        for counter, most_left in re.findall(r"(vmcnt|lgkmcnt) ?\( ?(\w+) ?\)", line):
            counters[counter](waves, int(most_left, 0))


def _mark(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    in_flight.copies.marks += waves


def _fence(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    scope = op.attributes.get("syncscope", "").strip('"')
    if op.integer("ordering") not in _RELEASING_ORDERINGS or scope.startswith(_NARROW_SCOPES):
        return
    if not scope.endswith("one-as"):
        in_flight.release(waves)
    if not scope.startswith("workgroup"):
        in_flight.copies.wait(waves, 0)


def _schedule(waves: Waves, op: Operation) -> None:
    """Its mask lists the kinds of instruction that may cross it."""
    if waves.batch.in_flight and not re.search(r"mem|_ds|ds_|dma", op.attributes["mask"]):
        waves.batch.in_flight.fix_order()


def releases_lds(barrier: Operation) -> bool:
    """Whether it comes with a fence."""
    spaces = barrier.attributes.get("address_spaces", "workgroup")
    return barrier.name in ("gpu.barrier", "rocdl.barrier") and "workgroup" in spaces


def _arrive(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    """`s_barrier` itself waits for no memory."""
    if op.name == "llvm.inline_asm":
        lines = assembly_lines(op)
        _wait_in_assembly(in_flight, waves, lines[: lines.index("s_barrier")])
    elif releases_lds(op):
        in_flight.release(waves)


def _leave(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    if op.name == "llvm.inline_asm":
        lines = assembly_lines(op)
        _wait_in_assembly(in_flight, waves, lines[lines.index("s_barrier") :])


def before_use(waves: Waves, op: Operation) -> None:
    if (in_flight := waves.batch.in_flight) and op in in_flight.uses:
        in_flight.use_loads(waves.executing(), op)


before_barrier, after_barrier = _handler(_arrive), _handler(_leave)

OPERATIONS: dict[str, Handler] = {
    "assembly hints": _handler(lambda in_flight, waves, op: _wait_in_assembly(in_flight, waves, assembly_lines(op))),
    "llvm.fence": _handler(_fence),
    "rocdl.asyncmark": _handler(_mark),
    "rocdl.s.waitcnt": _handler(lambda in_flight, waves, op: _wait_by_bits(in_flight, waves, op.integer("bitfield"))),
    "rocdl.sched.barrier": _schedule,
    "rocdl.wait.asyncmark": _handler(lambda in_flight, waves, op: in_flight.wait_for_marks(waves, op.integer("count"))),
}
