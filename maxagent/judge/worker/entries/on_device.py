"""The children that run traced programs on the device that is present, which for the `cpu` target is the CPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from maxagent.judge.emitted import clocks
from maxagent.judge.emitted.paired_timing import time_in_pairs
from maxagent.judge.protocol.arrays import read_arrays, write_arrays
from maxagent.judge.protocol.result import Rejected, reports_rejection
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.protocol.timing_limit import timing_seconds
from maxagent.judge.targets.base import TIMED_OUTPUTS, Assessment
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.hazards import bounds
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.jaxpr.errors import stage

_PALLAS_PLATFORMS = ("tpu", "cuda", "rocm")


def start_device() -> None:
    """Call it before any stage is announced, so that a failure is put down to the machine."""
    jax.device_put(np.ones(1, np.float32)).block_until_ready()


@reports_rejection
def run_control(
    task: dict[str, Any] | None, platform: dict[str, Any], given: str | None, variant: str
) -> dict[str, Any]:
    """What any sound device can do: a trivial kernel, and the reference of `task` on the inputs in `given`."""
    start_device()
    target = Platform(**platform)
    with stage("a trivial kernel", "crashed"):
        block = jnp.ones((8, 128))
        pl.pallas_call(_copy, block, interpret=jax.default_backend() != "tpu")(block).block_until_ready()
    if task and given:
        known = Task(**task)
        with jaxprs.as_chip(target), stage("the reference", "crashed"):
            reference = admission.load(str(known.folder / "0.json"), known, known.full, target, ())
            inputs = jax.device_put(read_arrays(Path(given), variant, known.full.inputs))
            jax.block_until_ready(_compile(reference, known, target)(*inputs))
    return {}


def _copy(source: Any, destination: Any) -> None:
    destination[...] = source[...]


def measure_ceilings(dtype: str) -> dict[str, float]:
    """Of a device that is in no table: a large matmul and a large copy."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square, multiply = jax.random.normal(jax.random.key(0), (side, side), jnp.float32), jax.jit(lambda x: x @ x)
    squares = [square.astype(one) for one in {"float32", dtype if "float" in dtype else "float32"}]
    product = min(clocks.on_host([functools.partial(multiply, one)]) for one in squares for _ in range(5))
    # In place, so that the time is the memory's and not that of faulting in fresh pages.
    increment, stream = jax.jit(lambda x: x + 1, donate_argnums=0), [jnp.ones(16 * side**2 if side < 8192 else 2**28)]

    def copy() -> jax.Array:
        stream[0] = increment(stream[0])
        return stream[0]

    passing = min(clocks.on_host([copy]) for _ in range(5))
    return {"flops_per_second": 2 * side**3 / product, "bytes_per_second": 2 * stream[0].nbytes / passing}


@reports_rejection
def measure(
    program: str, task: dict[str, Any], platform: dict[str, Any], given: str, variants: list[str], timed: bool
) -> dict[str, Any]:
    """Run every variant, then time the same executable on the first, in turns with the reference."""
    start_device()
    known, target = Task(**task), Platform(**platform)
    with jaxprs.as_chip(target):
        loaded = admission.load(program, known, known.full, target, known.known_inputs())
        if any(name.startswith("debug_") for name in loaded.operations()):
            raise Rejected("invalid", "a kernel that prints cannot be timed; remove its debug_print")
        if target.name == "cpu":
            bounds.require_constant_slices_fit(loaded)
        with stage("compile", "invalid", admission.first_kernel_line(loaded)):
            candidate = _compile(loaded, known, target)
        if target.name == "cpu":
            with stage("checking bounds", "unverified"):
                bounds.require_in_bounds(loaded, [read_arrays(Path(given), one, known.full.inputs) for one in variants])
        result = Assessment(flops=loaded.flops, kernel_shares=loaded.kernel_shares(known.traced_flops))
        return run_and_time(candidate, result, known, target, given, variants, timed)


def run_and_time(
    candidate: Callable[..., Any],
    result: Assessment,
    task: Task,
    platform: Platform,
    given: str,
    variants: list[str],
    timed: bool,
    outputs_of: Callable[[Any], Any] = list,
) -> dict[str, Any]:
    """`outputs_of` gives the arrays in what `candidate` returns."""
    # Before the reference has run here, so that no buffer can still hold its answer.
    with stage("run", "crashed"):
        for variant in variants:
            inputs = jax.device_put(read_arrays(Path(given), variant, task.full.inputs))
            _poison_free_memory(task)
            write_arrays(Path(), variant, outputs_of(candidate(*inputs)))
    if timed:
        with stage("compiling the reference", "unverified"):
            reference = admission.load(str(task.folder / "0.json"), task, task.full, platform, ())
            baseline = _compile(reference, task, platform)
        with stage("timing", "crashed"):
            result, last = _timed(result, candidate, baseline, read_arrays(Path(given), variants[0], task.full.inputs))
            write_arrays(Path(), TIMED_OUTPUTS, outputs_of(last))
    return result.model_dump(mode="json")


@reports_rejection
def time_pair(
    programs: list[str], task: dict[str, Any], platform: dict[str, Any], given: str, variant: str
) -> dict[str, Any]:
    """Time the first of two programs, in turns with the second."""
    start_device()
    known, target = Task(**task), Platform(**platform)
    with jaxprs.as_chip(target):
        loaded = [admission.load(program, known, known.full, target, known.known_inputs()) for program in programs]
        with stage("compile", "unverified"):
            candidate, rival = (_compile(program, known, target) for program in loaded)
        return run_pair(candidate, rival, known, given, variant)


def run_pair(
    candidate: Callable[..., Any], rival: Callable[..., Any], task: Task, given: str, variant: str
) -> dict[str, Any]:
    with stage("timing", "crashed"):
        rotation = clocks.rotating(read_arrays(Path(given), variant, task.full.inputs))
        clock, _ = clocks.best_clock(lambda: rival(*next(rotation)))
        return vars(
            time_in_pairs(lambda: candidate(*next(rotation)), lambda: rival(*next(rotation)), clock, timing_seconds())
        )


def _compile(program: ProgramSummary, task: Task, platform: Platform) -> Callable[..., Any]:
    interpret = platform.name not in _PALLAS_PLATFORMS  # Elsewhere, this lowers a kernel to plain XLA.
    function = rewrites.with_kernels(
        rewrites.as_on_chip(program.traced, None) if interpret else program.traced,
        lambda kernel: rewrites.with_params(kernel, interpret=interpret, cost_estimate=None),
    )
    return jax.jit(function).lower(*jaxprs.abstract(task.full.inputs)).compile()


def _poison_free_memory(task: Task) -> None:
    """The allocator is likely to hand these buffers out next, so an element that is not written shows."""
    specs = [spec for spec in task.full.outputs if spec.is_float]
    jax.block_until_ready([jnp.full(spec.shape, jnp.nan, spec.numpy_dtype) for spec in specs])


def _timed(
    result: Assessment, candidate: Callable[..., Any], baseline: Callable[..., Any], inputs: list[Any]
) -> tuple[Assessment, Any]:
    """With what the candidate returns afterwards."""
    rotation = clocks.rotating(inputs)
    clock, note = clocks.best_clock(lambda: baseline(*next(rotation)))
    outcome = time_in_pairs(
        lambda: candidate(*next(rotation)), lambda: baseline(*next(rotation)), clock, timing_seconds()
    )
    return result.model_copy(update={**vars(outcome), "notes": [note] if note else []}), candidate(*next(rotation))
