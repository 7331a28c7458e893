"""The operations that wait for memory, with the waits that LLVM adds at fences and barriers on gfx942 and gfx950."""

import re
from collections.abc import Callable

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.in_flight import InFlight
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation

_RELEASING_ORDERINGS = 5, 6, 7  # These are LLVM's numbers for release, acq_rel and seq_cst.
_SCOPES_WITHIN_A_WAVE = "singlethread", "wavefront"
_MEMORY_INSTRUCTIONS = re.compile(r"mem|_ds|ds_|dma")

# A wait is given the accesses in flight, the mask of the waves that execute it, and its operation.
_Wait = Callable[[InFlight, np.ndarray, Operation], None]


def assembly_lines(op: Operation) -> list[str]:
    """The instructions of an `llvm.inline_asm`, with single spaces. MLIR prints tabs and line ends as escapes."""
    lines = op.attributes["asm_string"][1:-1].replace("\\09", " ").split("\\0A")
    return [" ".join(line.split()) for line in lines if line.strip()]


def releases_lds(barrier: Operation) -> bool:
    """Whether the barrier comes with a fence for LDS."""
    spaces = barrier.attributes.get("address_spaces", "workgroup")
    return barrier.name in ("gpu.barrier", "rocdl.barrier") and "workgroup" in spaces


def before_use(waves: Waves, op: Operation) -> None:
    """Wait for the loads from LDS whose results the operation needs."""
    in_flight = waves.batch.in_flight
    if in_flight and op in in_flight.loads_used_by:
        in_flight.use_loads(waves.executing(), op)


def _as_handler(wait: _Wait) -> Handler:
    """Make a handler of a wait. Every wait is also a scheduling boundary."""

    def handle(waves: Waves, op: Operation, *operands: np.ndarray) -> None:
        if in_flight := waves.batch.in_flight:
            in_flight.fix_order()
            wait(in_flight, waves.executing(), op)

    return handle


def _wait_by_bits(in_flight: InFlight, waves: np.ndarray, bits: int) -> None:
    """In the operand of `s_waitcnt`, bits 0 to 3 and 14 to 15 are `vmcnt`, and bits 8 to 11 are `lgkmcnt`."""
    in_flight.wait_for_copies(waves, (bits & 0xF) | ((bits >> 10) & 0x30))
    in_flight.wait_for_lds(waves, (bits >> 8) & 0xF)


def _wait_in_assembly(in_flight: InFlight, waves: np.ndarray, lines: list[str]) -> None:
    wait_for = {"vmcnt": in_flight.wait_for_copies, "lgkmcnt": in_flight.wait_for_lds}
    for line in lines:
        if bits := re.fullmatch(r"s_waitcnt (\w+)", line):
            _wait_by_bits(in_flight, waves, int(bits[1], 0))
        for counter, most_left in re.findall(r"(vmcnt|lgkmcnt) ?\( ?(\w+) ?\)", line):
            wait_for[counter](waves, int(most_left, 0))


@_as_handler
def before_barrier(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    """Carry out the waits that come with a barrier. `s_barrier` itself waits for no memory."""
    if op.name == "llvm.inline_asm":
        lines = assembly_lines(op)
        _wait_in_assembly(in_flight, waves, lines[: lines.index("s_barrier")])
    elif releases_lds(op):
        in_flight.release(waves)


@_as_handler
def after_barrier(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    """Carry out the waits that follow `s_barrier` in the same piece of inline assembly."""
    if op.name == "llvm.inline_asm":
        lines = assembly_lines(op)
        _wait_in_assembly(in_flight, waves, lines[lines.index("s_barrier") :])


@_as_handler
def _assembly_hints(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    _wait_in_assembly(in_flight, waves, assembly_lines(op))


@_as_handler
def _waitcnt(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    _wait_by_bits(in_flight, waves, op.integer("bitfield"))


@_as_handler
def _mark(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    in_flight.mark(waves)


@_as_handler
def _wait_for_marks(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    in_flight.wait_for_marks(waves, op.integer("count"))


@_as_handler
def _fence(in_flight: InFlight, waves: np.ndarray, op: Operation) -> None:
    scope = op.attributes.get("syncscope", "").strip('"')
    if op.integer("ordering") not in _RELEASING_ORDERINGS or scope.startswith(_SCOPES_WITHIN_A_WAVE):
        return
    if not scope.endswith("one-as"):  # A fence for one address space does not order LDS.
        in_flight.release(waves)
    if not scope.startswith("workgroup"):  # A fence for a wider scope waits for all of global memory.
        in_flight.wait_for_copies(waves, 0)


def _scheduling_barrier(waves: Waves, op: Operation) -> None:
    """Its mask lists the kinds of instruction that may still cross it."""
    if waves.batch.in_flight and not _MEMORY_INSTRUCTIONS.search(op.attributes["mask"]):
        waves.batch.in_flight.fix_order()


OPERATIONS: dict[str, Handler] = {
    "assembly hints": _assembly_hints,
    "llvm.fence": _fence,
    "rocdl.asyncmark": _mark,
    "rocdl.s.waitcnt": _waitcnt,
    "rocdl.sched.barrier": _scheduling_barrier,
    "rocdl.wait.asyncmark": _wait_for_marks,
}
