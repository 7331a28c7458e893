"""Running a block under a mask: the `scf` dialect, and the table of everything else."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from maxagent.judge.worker.flydsl.interpreter import arith, gpu, llvm, mfma, rocdl, vector, waits
from maxagent.judge.worker.flydsl.interpreter.waves import Waves
from maxagent.judge.worker.flydsl.ir import Block, Module, Operation, Unsupported

OPERATIONS = {
    name: one for dialect in (arith, gpu, llvm, mfma, rocdl, vector, waits) for name, one in dialect.OPERATIONS.items()
}
BARRIERS = ("gpu.barrier", "rocdl.barrier", "rocdl.s.barrier", "assembly `s_barrier`")
LAUNCH = "gpu.launch_func"

ENDINGS = ("scf.yield", "scf.condition", "gpu.return", "func.return")
_LONGEST_SEARCH = 1024
GOLDEN = (5**0.5 - 1) / 2

# It pauses at each barrier and launch, with the operation and its operands, and returns the block's results.
Run = Generator[tuple[Operation, list[Any]], None, list[Any]]

name_of = functools.cache(rocdl.specific_name)


def require_known(module: Module) -> None:
    """Of all operations, and not only those that some inputs reach."""
    known = {*OPERATIONS, *BARRIERS, *ENDINGS, *_CONTROL, LAUNCH}
    if unknown := next((one for one in module.walk() if name_of(one) not in known), None):
        raise Unsupported(name_of(unknown) + f" (kernel.py, line {unknown.line})" * bool(unknown.line))


def run_block(waves: Waves, block: Block, arguments: Sequence[Any], values: dict[int, Any]) -> Run:
    values.update(zip(block.arguments, arguments, strict=True))
    waves.count_operations(len(block.operations))
    for op, dying in _with_last_uses(block):
        name, operands = name_of(op), [values[number] for number in op.operands]
        waits.before_use(waves, op)
        if handler := OPERATIONS.get(name):
            result = handler(waves, op, *operands)
            results = result if isinstance(result, list) else [result]
        elif name in ENDINGS:
            return operands
        elif name in _CONTROL:
            results = yield from _CONTROL[name](waves, op, operands, values)
        else:
            waits.before_barrier(waves, op)
            yield op, operands
            waits.after_barrier(waves, op)
            results = [None]
        values.update(zip(op.results, results, strict=False))
        for number in dying:
            del values[number]
    return []


@functools.cache
def _with_last_uses(block: Block) -> list[tuple[Operation, list[int]]]:
    """Each operation, with the block's values that nothing needs after it. Unrolled kernels make thousands."""
    last = {}
    for op in block.operations:
        inner = (number for region in op.regions for one in region.walk() for number in one.operands)
        last.update(dict.fromkeys((*op.operands, *inner), op))
    dying: dict[Operation, list[int]] = {op: [] for op in block.operations}
    for number in (number for op in block.operations for number in op.results if number in last):
        dying[last[number]].append(number)
    return list(dying.items())


@contextlib.contextmanager
def _narrowed(waves: Waves, active: np.ndarray, weight: Any = 1) -> Iterator[None]:
    before = waves.mask, waves.weights
    waves.mask, waves.weights = active, waves.weights * weight
    yield
    waves.mask, waves.weights = before


def _merged(waves: Waves, active: np.ndarray, new: list[Any], old: list[Any]) -> list[Any]:
    if not (waves.mask & ~active).any():
        return new
    return [arith.choose(active[:, None], one, other) for one, other in zip(new, old, strict=True)]


def _if(waves: Waves, op: Operation, operands: list[Any], values: dict[int, Any]) -> Run:
    taken, outcomes = waves.mask & operands[0][:, 0], []
    for region, active in zip(op.regions, (taken, waves.mask & ~taken), strict=True):
        if active.any():
            with _narrowed(waves, active):
                outcomes.append((yield from run_block(waves, region, [], values)))
    return _merged(waves, taken, *outcomes) if len(outcomes) == 2 else outcomes[0]


def _for(waves: Waves, op: Operation, operands: list[Any], values: dict[int, Any]) -> Run:
    (start, stop, step), carried = operands[:3], operands[3:]
    if "unsignedCmp" in op.attributes or (waves.each(step)[waves.mask] <= 0).any():
        raise Unsupported("scf.for with an unsigned bound, or a step that is not positive")
    trips = waves.each(-((start.astype(np.int64) - stop) // np.maximum(step, 1)))[:, 0]
    most = int(trips[waves.mask].max())
    iterations: Any = ((number, number < trips, 1) for number in range(most))
    if tally := waves.batch.tally:
        tally.trips[op] = max(tally.trips[op], most)
        if tally.skips_iterations and most > 3 and (most > _LONGEST_SEARCH or not _may_be_a_search(op)):
            # The first and the last, and for all the others one that differs between workgroups.
            middle = 1 + ((waves.members + 1) * GOLDEN % 1 * (trips - 2)).astype(np.int64)
            iterations = (0, trips > 0, 1), (middle, trips > 2, np.maximum(trips - 2, 0)), (trips - 1, trips > 1, 1)
    for number, is_due, weight in iterations:
        active, counter = waves.mask & is_due, (start + np.reshape(number, (-1, 1)) * step).astype(start.dtype)
        with _narrowed(waves, active, weight):
            results = yield from run_block(waves, op.regions[0], [counter, *carried], values)
        carried = _merged(waves, active, results, carried)
    return carried


@functools.cache
def _may_be_a_search(loop: Operation) -> bool:
    """A light loop that yields integers may decide what the rest of the kernel does, so all of it must run."""
    is_heavy = any(name_of(one) in BARRIERS or one.name in mfma.OPERATIONS for one in loop.regions[0].walk())
    return not is_heavy and any(kind.startswith("i") for kind in loop.result_types)


def _while(waves: Waves, op: Operation, operands: list[Any], values: dict[int, Any]) -> Run:
    active, carried, results, trips = waves.mask, operands, None, 0
    while True:
        with _narrowed(waves, active):
            goes_on, *passed = yield from run_block(waves, op.regions[0], carried, values)
        results = passed if results is None else _merged(waves, active, passed, results)
        if not (active := active & goes_on[:, 0]).any():
            break
        with _narrowed(waves, active):
            carried = yield from run_block(waves, op.regions[1], passed, values)
        trips += 1
    if tally := waves.batch.tally:
        tally.trips[op] = max(tally.trips[op], trips)
    return results


_CONTROL: dict[str, Callable[..., Run]] = {"scf.if": _if, "scf.for": _for, "scf.while": _while}
