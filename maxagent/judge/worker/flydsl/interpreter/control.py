"""Running a block of operations under a mask: the branches and loops of `scf`, and the table of everything else."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxagent.judge.worker.flydsl.interpreter import arith, gpu, llvm, mfma, rocdl, vector, waits
from maxagent.judge.worker.flydsl.interpreter.launch import GOLDEN_RATIO
from maxagent.judge.worker.flydsl.interpreter.rocdl import name_of
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Block, Module, Operation, Unsupported

OPERATIONS: dict[str, Handler] = {
    name: handler
    for dialect in (arith, gpu, llvm, mfma, rocdl, vector, waits)
    for name, handler in dialect.OPERATIONS.items()
}
BARRIERS = ("gpu.barrier", "rocdl.barrier", "rocdl.s.barrier", "assembly `s_barrier`")
LAUNCH = "gpu.launch_func"
TERMINATORS = ("scf.yield", "scf.condition", "gpu.return", "func.return")

_SAMPLED_ITERATIONS = 3
_LONGEST_SEARCH = 1024

# The values that have been computed, by their numbers in the IR.
Values = dict[int, Any]
# A block's run pauses at each barrier and launch, yielding the operation and its operands. It returns its results.
BlockRun = Generator[tuple[Operation, list[Any]], None, list[Any]]


def require_known(module: Module) -> None:
    """Raise `Unsupported` if the module has an operation that we cannot run, even where no input would reach it."""
    known = {*OPERATIONS, *BARRIERS, *TERMINATORS, *_CONTROL_FLOW, LAUNCH}
    for op in module.walk():
        if name_of(op) not in known:
            where = f" (kernel.py, line {op.line})" if op.line else ""
            raise Unsupported(name_of(op) + where)


def run_block(waves: Waves, block: Block, arguments: Sequence[Any], values: Values) -> BlockRun:
    """Run the block in the waves' active lanes. `values` has those of the blocks around it."""
    values.update(zip(block.arguments, arguments, strict=True))
    waves.count_operations(len(block.operations))
    for op, last_used in _last_uses(block).items():
        name, operands = name_of(op), [values[number] for number in op.operands]
        waits.before_use(waves, op)
        if handler := OPERATIONS.get(name):
            result = handler(waves, op, *operands)
            results = result if isinstance(result, list) else [result]
        elif name in TERMINATORS:
            return operands
        elif name in _CONTROL_FLOW:
            results = yield from _CONTROL_FLOW[name](waves, op, operands, values)
        else:  # It is a barrier or a launch, which the caller carries out.
            waits.before_barrier(waves, op)
            yield op, operands
            waits.after_barrier(waves, op)
            results = [None]  # A launch gives a token, which nothing looks into.
        values.update(zip(op.results, results, strict=False))
        for number in last_used:
            del values[number]
    return []


@functools.cache
def _last_uses(block: Block) -> dict[Operation, list[int]]:
    """Each operation in order, with the block's values that nothing needs after it. Unrolled kernels make thousands."""
    last_users = {number: op for op in block.operations for inner in op.walk() for number in inner.operands}
    last_uses: dict[Operation, list[int]] = {op: [] for op in block.operations}
    for op in block.operations:
        for number in op.results:
            if number in last_users:
                last_uses[last_users[number]].append(number)
    return last_uses


@contextlib.contextmanager
def _masked(waves: Waves, active: np.ndarray, weight: int | np.ndarray = 1) -> Iterator[None]:
    """Inside, only the `active` lanes run, and each stands for `weight` times as many runs."""
    before = waves.mask, waves.weights
    waves.mask, waves.weights = active, waves.weights * weight
    yield
    waves.mask, waves.weights = before


def _merged(waves: Waves, active: np.ndarray, new_values: list[Any], old_values: list[Any]) -> list[Any]:
    """The new values in the lanes that were `active`, and the old ones in the others."""
    if not (waves.mask & ~active).any():
        return new_values
    return [arith.choose(active[:, None], new, old) for new, old in zip(new_values, old_values, strict=True)]


def _if(waves: Waves, op: Operation, operands: list[Any], values: Values) -> BlockRun:
    """Each branch runs in the lanes that take it, if any do."""
    takes_first = waves.mask & operands[0][:, 0]
    branch_results = []
    for region, active in zip(op.regions, (takes_first, waves.mask & ~takes_first), strict=True):
        if active.any():
            with _masked(waves, active):
                results = yield from run_block(waves, region, [], values)
            branch_results.append(results)
    if len(branch_results) == 1:
        return branch_results[0]
    return _merged(waves, takes_first, *branch_results)


class _Iteration(NamedTuple):
    """One run of a loop's body. Each field is the same for all lanes, or has an entry for each."""

    number: int | np.ndarray
    is_due: np.ndarray
    weight: int | np.ndarray = 1  # How many iterations it stands for.


def _for(waves: Waves, op: Operation, operands: list[Any], values: Values) -> BlockRun:
    """The body runs until no lane has an iteration left."""
    start, stop, step, *carried = operands
    if "unsignedCmp" in op.attributes or (waves.per_lane(step)[waves.mask] <= 0).any():
        raise Unsupported("scf.for with an unsigned bound, or a step that is not positive")
    rounded_up_quotient = -((start.astype(np.int64) - stop) // np.maximum(step, 1))
    trips = waves.per_lane(rounded_up_quotient)[:, 0]
    most_trips = int(trips[waves.mask].max())

    iterations: Iterable[_Iteration] = (_Iteration(number, number < trips) for number in range(most_trips))
    if tally := waves.batch.tally:
        tally.count_loop(op, most_trips)
        if tally.skips_iterations and _can_be_sampled(op, most_trips):
            iterations = _sampled_iterations(waves, trips)

    for iteration in iterations:
        active = waves.mask & iteration.is_due
        counter = (start + np.reshape(iteration.number, (-1, 1)) * step).astype(start.dtype)
        with _masked(waves, active, iteration.weight):
            results = yield from run_block(waves, op.regions[0], [counter, *carried], values)
        carried = _merged(waves, active, results, carried)
    return carried


def _can_be_sampled(loop: Operation, trips: int) -> bool:
    if trips <= _SAMPLED_ITERATIONS:
        return False
    return trips > _LONGEST_SEARCH or not _may_be_a_search(loop)


@functools.cache
def _may_be_a_search(loop: Operation) -> bool:
    """A light loop that yields integers may decide what the rest of the kernel does, so all of it must run."""
    is_heavy = any(name_of(op) in BARRIERS or op.name in mfma.OPERATIONS for op in loop.regions[0].walk())
    return not is_heavy and any(result_type.startswith("i") for result_type in loop.result_types)


def _sampled_iterations(waves: Waves, trips: np.ndarray) -> list[_Iteration]:
    """The first iteration, the last, and one that stands for all the others and differs between workgroups."""
    fractions = (waves.batch_positions + 1) * GOLDEN_RATIO % 1
    middle = 1 + (fractions * (trips - 2)).astype(np.int64)
    return [
        _Iteration(0, is_due=trips > 0),
        _Iteration(middle, is_due=trips > 2, weight=np.maximum(trips - 2, 0)),
        _Iteration(trips - 1, is_due=trips > 1),
    ]


def _while(waves: Waves, op: Operation, operands: list[Any], values: Values) -> BlockRun:
    """Lanes leave the loop one by one. Each keeps what the test passed on when it last ran in that lane."""
    test, body = op.regions
    active, carried, results, trips = waves.mask, operands, None, 0
    while True:
        with _masked(waves, active):
            goes_on, *passed_on = yield from run_block(waves, test, carried, values)
        results = passed_on if results is None else _merged(waves, active, passed_on, results)
        active = active & goes_on[:, 0]
        if not active.any():
            break
        with _masked(waves, active):
            carried = yield from run_block(waves, body, passed_on, values)
        trips += 1
    if tally := waves.batch.tally:
        tally.count_loop(op, trips)
    return results


_CONTROL_FLOW: dict[str, Callable[..., BlockRun]] = {"scf.if": _if, "scf.for": _for, "scf.while": _while}
