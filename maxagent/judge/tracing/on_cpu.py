"""The `cpu` target's children. Only `export` imports the candidate; `measure` loads the program that it left."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from maxagent.judge.arrays import INPUT_VARIANTS, variant_inputs, write_arrays
from maxagent.judge.result import Rejected
from maxagent.judge.task import Task
from maxagent.judge.tracing import jaxprs
from maxagent.judge.tracing.candidate import Candidate, reports_rejection, stage
from maxagent.judge.tracing.reference import reference_function

PROGRAM_FILE = "program.bin"

_TIMING_SECONDS = 2.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 1000
_HOPELESS_SLOWDOWN = 10  # One round is enough to place a kernel this far behind the baseline.


def _export(function: Callable[..., Any], task: Task) -> None:
    exported = jax.export.export(jax.jit(function), platforms=["cpu"])(*jaxprs.abstract(task.inputs))
    Path(PROGRAM_FILE).write_bytes(exported.serialize())


def _load(folder: str, task: Task) -> Callable[..., Any]:
    exported = jax.export.deserialize(bytearray(Path(folder, PROGRAM_FILE).read_bytes()))
    return jax.jit(exported.call).lower(*jaxprs.abstract(task.inputs)).compile()


def prepare(workload: dict[str, Any], task: dict[str, Any]) -> dict[str, float]:
    """Export the baseline, and measure this machine's ceilings with a large matmul and a large copy."""
    known = Task(**task)
    _export(reference_function(workload, known), known)
    square = jax.random.normal(jax.random.key(0), (2048, 2048), jnp.float32)
    dtypes = {"float32", known.dtype} if "float" in known.dtype else {"float32"}
    multiply = min(_best_seconds(jax.jit(lambda x: x @ x), square.astype(dtype)) for dtype in dtypes)
    # In place, so that the time is the memory's and not that of faulting in fresh pages.
    increment, stream, copy = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.ones(2**26, jnp.float32), float("inf")
    for _ in range(5):
        seconds, stream = _timed(increment, [stream])
        copy = min(copy, seconds)
    return {"flops_per_second": 2 * 2048**3 / multiply, "bytes_per_second": 2 * stream.nbytes / copy}


@reports_rejection
def export(source: str, task: dict[str, Any]) -> dict[str, Any]:
    known = Task(**task)
    trace = Candidate.from_source(source, known).trace({})
    if any(name.startswith("debug_") for name in trace.program.operations):
        raise Rejected("invalid", "a kernel that prints cannot be timed; remove its debug_print")
    with stage("compile", "invalid"):
        _export(jaxprs.with_kernel_params(trace.jaxpr, lambda _: {"interpret": True}), known)
    return {"program": trace.program.model_dump(mode="json")}


@reports_rejection
def measure(task: dict[str, Any], candidate_folder: str, baseline_folder: str) -> dict[str, Any]:
    """Run every input variant, then time the same executable in turns with the baseline."""
    known = Task(**task)
    with stage("compile", "invalid"):
        candidate, baseline = _load(candidate_folder, known), _load(baseline_folder, known)
    with stage("run", "crashed"):
        for variant in reversed(INPUT_VARIANTS):
            inputs = jax.device_put(variant_inputs(known.inputs_folder, known.inputs, {}, variant))
            write_arrays(Path(), variant, candidate(*inputs))
        _timed(baseline, inputs)
        candidate_times: list[float] = []
        baseline_times: list[float] = []
        while not _enough(candidate_times, baseline_times):
            baseline_times.append(_timed(baseline, inputs)[0])
            seconds, outputs = _timed(candidate, inputs)
            candidate_times.append(seconds)
        write_arrays(Path(), "drawn", outputs)  # What was timed is what gets checked.
    # Other work on the machine only ever adds time, so the lower quartile is steadier than the median.
    seconds, baseline_seconds = (sorted(times)[len(times) // 4] for times in (candidate_times, baseline_times))
    return {"seconds": seconds, "baseline_seconds": baseline_seconds}


def _enough(candidate_times: list[float], baseline_times: list[float]) -> bool:
    rounds = len(candidate_times)
    if sum(candidate_times) + sum(baseline_times) < _TIMING_SECONDS:
        return rounds >= _MOST_ROUNDS
    return rounds >= _FEWEST_ROUNDS or min(candidate_times) > _HOPELESS_SLOWDOWN * max(baseline_times)


def _timed(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    outputs = jax.block_until_ready(function(*inputs))
    return time.perf_counter() - start, outputs


def _best_seconds(function: Callable[..., Any], argument: jax.Array) -> float:
    return min(_timed(function, [argument])[0] for _ in range(5))
