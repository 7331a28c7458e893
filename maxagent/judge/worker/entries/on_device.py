"""The children that run traced programs on the device that is present, which for the `cpu` target is the CPU."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from maxagent.judge.emitted import clocks
from maxagent.judge.emitted.paired_timing import PairedTiming, time_in_pairs
from maxagent.judge.protocol.arrays import read_arrays, write_arrays
from maxagent.judge.protocol.files import TIMED_OUTPUTS
from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.requests import HealthRequest, MeasureRequest, TimePairRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.protocol.timing_limit import timing_seconds
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.hazards import bounds
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.jaxpr.errors import stage
from maxagent.judge.worker.jaxpr.untimed import compiling_quickly
from maxagent.kernels.hardware import Ceilings

_PALLAS_PLATFORMS = ("tpu", "cuda", "rocm")
_CEILING_TRIES = 5  # The fastest counts.

Executable = Callable[..., Any]  # A compiled program, which takes the workload's array inputs.


def start_device() -> None:
    """Start JAX's back end. Call it before any stage is announced, so that a failure is put down to the machine."""
    jax.device_put(np.ones(1, np.float32)).block_until_ready()


def measure(request: MeasureRequest) -> Assessment:
    """Run every variant, then time the same executable on the first, in turns with the reference."""
    start_device()
    task, platform = request.task, request.platform
    # XLA's code for the CPU silently clamps an access that is out of bounds, which would hide the fault.
    checks_bounds = platform.name == "cpu"
    with jaxprs.as_chip(platform):
        program = admission.load(request.program, task, task.full, platform, task.known_inputs())
        if any(name.startswith("debug_") for name in program.operations()):
            raise Rejected("invalid", "a kernel that prints cannot be timed; remove its debug_print")
        if checks_bounds:
            bounds.require_constant_slices_fit(program)
        with stage("compile", "invalid", admission.first_kernel_line(program)):
            candidate = _compile(program, task, platform)
        if checks_bounds:
            with stage("checking bounds", "unverified"):
                inputs = [read_arrays(request.inputs_folder, variant, task.full.inputs) for variant in request.variants]
                bounds.require_in_bounds(program, inputs)
        untimed = Assessment(flops=program.flops, kernel_shares=program.kernel_shares(task.traced_flops))
        return run_and_time(candidate, untimed, request)


def run_and_time(
    candidate: Executable, untimed: Assessment, request: MeasureRequest, outputs_of: Callable[[Any], Any] = list
) -> Assessment:
    """Write a candidate's outputs, and add its times to `untimed`. `outputs_of` finds the arrays in what it returns."""
    task = request.task
    # This comes before the reference has run here, so that no buffer can still hold its answer.
    with stage("run", "crashed"):
        for variant in request.variants:
            inputs = jax.device_put(read_arrays(request.inputs_folder, variant, task.full.inputs))
            _poison_free_memory(task)
            write_arrays(Path(), variant, outputs_of(candidate(*inputs)))
    if not request.is_timed:
        return untimed
    with stage("compiling the reference", "unverified"):
        baseline = _compile_reference(task, request.platform)
    with stage("timing", "crashed"):
        rotation = clocks.rotating(read_arrays(request.inputs_folder, request.variants[0], task.full.inputs))
        timing, note = _time_in_turns(candidate, baseline, rotation)
        write_arrays(Path(), TIMED_OUTPUTS, outputs_of(candidate(*next(rotation))))
    timed = untimed.model_copy()
    timed.seconds, timed.seconds_interval = timing.seconds, timing.seconds_interval
    timed.baseline_seconds, timed.speedup_interval = timing.baseline_seconds, timing.speedup_interval
    timed.notes = [note] if note else []
    return timed


def time_pair(request: TimePairRequest) -> PairedTiming:
    """Compile two programs, and time the first in turns with the second."""
    start_device()
    task, platform = request.task, request.platform
    with jaxprs.as_chip(platform):
        files = request.program, request.rival_program
        programs = [admission.load(file, task, task.full, platform, task.known_inputs()) for file in files]
        with stage("compile", "unverified"):
            candidate, rival = (_compile(program, task, platform) for program in programs)
        return time_executables(candidate, rival, request)


def time_executables(candidate: Executable, rival: Executable, request: TimePairRequest) -> PairedTiming:
    """Time one compiled program in turns with another, on the request's inputs."""
    with stage("timing", "crashed"):
        rotation = clocks.rotating(read_arrays(request.inputs_folder, request.variant, request.task.full.inputs))
        timing, _ = _time_in_turns(candidate, rival, rotation)
    return timing


def _time_in_turns(
    candidate: Executable, baseline: Executable, rotation: Iterator[list[jax.Array]]
) -> tuple[PairedTiming, str | None]:
    """The times, and a note if they had to be taken by the host's clock. `rotation` gives the inputs of each call."""

    def call_candidate() -> Any:
        return candidate(*next(rotation))

    def call_baseline() -> Any:
        return baseline(*next(rotation))

    clock, note = clocks.best_clock(call_baseline)
    return time_in_pairs(call_candidate, call_baseline, clock, timing_seconds()), note


def check_health(request: HealthRequest) -> None:
    """Run what any sound device can: a trivial kernel, and the reference if the request has one."""
    start_device()
    with stage("a trivial kernel", "crashed"):
        block = jnp.ones((8, 128))
        pl.pallas_call(_copy_kernel, block, interpret=jax.default_backend() != "tpu")(block).block_until_ready()
    if run := request.reference:
        with jaxprs.as_chip(request.platform), stage("the reference", "crashed"):
            inputs = jax.device_put(read_arrays(run.inputs_folder, run.variant, run.task.full.inputs))
            jax.block_until_ready(_compile_reference(run.task, request.platform)(*inputs))


def _copy_kernel(source: Any, destination: Any) -> None:
    destination[...] = source[...]


def measure_ceilings(dtype: str) -> Ceilings:
    """Measure the peak rates of a device that is in no table, by a large product and a large copy."""
    is_cpu = jax.default_backend() == "cpu"
    return Ceilings(
        flops_per_second=_measure_product(dtype, side=2048 if is_cpu else 8192),
        bytes_per_second=_measure_copy(elements=2**26 if is_cpu else 2**28),
    )


def _measure_product(dtype: str, side: int) -> float:
    """The FLOP/s of squaring a matrix, in float32 or in `dtype`, whichever is faster."""
    with compiling_quickly():
        matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.float32)
    square = jax.jit(lambda x: x @ x)
    dtypes = {"float32", dtype} if "float" in dtype else {"float32"}
    calls = [functools.partial(square, matrix.astype(name)) for name in dtypes]
    return 2 * side**3 / min(clocks.on_host([call]) for call in calls for _ in range(_CEILING_TRIES))


def _measure_copy(elements: int) -> float:
    """The bytes per second of reading and writing an array in place, which leaves out faulting in fresh pages."""
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = jnp.ones(elements)

    def copy() -> jax.Array:
        nonlocal array
        array = increment(array)
        return array

    seconds = min(clocks.on_host([copy]) for _ in range(_CEILING_TRIES))
    return 2 * array.nbytes / seconds


def _compile_reference(task: Task, platform: Platform) -> Executable:
    return _compile(admission.load(task.reference_program, task, task.full, platform, ()), task, platform)


def _compile(program: ProgramSummary, task: Task, platform: Platform) -> Executable:
    interpret = platform.name not in _PALLAS_PLATFORMS  # Elsewhere, this lowers a kernel to plain XLA.
    function = rewrites.with_kernels(
        rewrites.as_on_chip(program.traced, None) if interpret else program.traced,
        lambda kernel: rewrites.with_params(kernel, interpret=interpret, cost_estimate=None),
    )
    return jax.jit(function).lower(*jaxprs.abstract(task.full.inputs)).compile()


def _poison_free_memory(task: Task) -> None:
    """The allocator is likely to hand these buffers out next, so an element that is not written shows."""
    specs = [spec for spec in task.full.outputs if spec.is_float]
    with compiling_quickly():
        jax.block_until_ready([jnp.full(spec.shape, jnp.nan, spec.numpy_dtype) for spec in specs])
