"""The child that runs a traced program in Pallas's TPU or GPU interpreter."""

import contextlib
import dataclasses
import io
import itertools
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from maxagent.judge.protocol.advice import lines_in
from maxagent.judge.protocol.arrays import read_arrays, write_arrays
from maxagent.judge.protocol.result import Rejected, reports_rejection
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.worker.analysis.admission import load
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.hazards import bounds
from maxagent.judge.worker.hazards.races import RaceDetector
from maxagent.judge.worker.jaxpr import jax_internals, jaxprs, rewrites, slices
from maxagent.judge.worker.jaxpr.errors import KERNEL_FILE, rejection_for
from maxagent.judge.worker.jaxpr.ref_views import with_plain_loads
from maxagent.judge.worker.shrinking import equivalence
from maxagent.judge.worker.shrinking.reduced_shapes import interpretation_seconds
from maxagent.kernels.hardware import TpuChip
from maxagent.sandbox import usable_cpus
from maxagent.sandbox.child import announce, is_out_of_memory

_FAULT = re.compile(r"(Out-of-bounds|Revisited block|Read of uninitialized)[^\n]*", re.IGNORECASE)


@reports_rejection
def interpret(
    programs: list[str],
    task: dict[str, Any],
    platform: dict[str, Any],
    sizes: dict[str, int],
    given: str,
    variants: list[str],
    seconds: float,
) -> dict[str, Any]:
    """Write the outputs for each variant, unless that would take more than about `seconds`.

    `programs` are the files for the full shape and for `sizes`. The result says how far the one speaks for the other.
    """
    known, target = Task(**task), Platform(**platform)
    signature = known.at(sizes)
    inputs = {variant: read_arrays(Path(given), variant, signature.inputs) for variant in variants}
    # Simulated cores wait for each other, so with one thread XLA would hang. It reads this when it first runs.
    os.environ["PJRT_NPROC"] = str(max(usable_cpus(), 2))
    slices.simulate(target.devices)
    with jaxprs.as_chip(target):
        program = load(programs[1], known, signature, target, _steering(inputs[variants[0]], known))
        if len(variants) * interpretation_seconds(program, signature) > seconds:
            return {"too_large": True}
        report: dict[str, Any] = {"too_large": False, "flops": program.flops}
        if sizes:
            report |= _doubts(load(programs[0], known, known.full, target, known.known_inputs()), program)
        _run(program, target, _mode(program, target), inputs)
    return report


def _steering(inputs: list[Any], task: Task) -> list[Any]:
    """The same inputs that are known at the full shape, so that the two walks can be compared."""
    return [array if index in task.drawn_inputs else None for index, array in enumerate(inputs)]


def _doubts(full: ProgramSummary, reduced: ProgramSummary) -> dict[str, str]:
    if not equivalence.has_enough_steps(full, reduced, 2) or not equivalence.is_same_kernel(full, reduced):
        return {"objection": "at the full shape the kernel takes paths that it does not take at the reduced one"}
    for key, whole in (("objection", False), ("doubt", True)):
        if pair := equivalence.unexplained_constant(full, reduced, integers=whole):
            return {key: "a constant is {:g} at the full shape and {:g} at the reduced one".format(*pair)}
    return {}


def _mode(program: ProgramSummary, platform: Platform) -> Any:
    if not isinstance(platform.chip, TpuChip):
        return jax_internals.gpu_interpreter(detect_races=True)
    cores = platform.chip.cores if any(call.has_parallel_axis for call in program.kernels) else 1
    can_race = cores > 1 or "dma_start" in program.operations()
    # The seed shuffles parallel axes, as a chip with two cores may.
    return pltpu.InterpretParams(
        detect_races=can_race,
        num_cores_or_threads=cores,
        random_seed=1 if cores > 1 else None,
        vector_clock_size=64 if can_race else None,
    )


def _for_interpreter(kernel: jaxprs.JaxprEqn, mode: Any) -> jaxprs.JaxprEqn:
    """Unlike the compiler, it wants semantics for the axes that `vmap` added, and all parallel axes first."""
    options = kernel.params.get("compiler_params")
    if isinstance(options, pltpu.CompilerParams) and options.dimension_semantics and "grid_mapping" in kernel.params:
        semantics: list[Any] = list(options.dimension_semantics)
        for axis in sorted(kernel.params["grid_mapping"].vmapped_dims):
            semantics.insert(axis, "parallel")
        leading = list(itertools.takewhile(lambda one: one in ("parallel", pltpu.PARALLEL), semantics))
        ordered: Any = (*leading, *["arbitrary"] * (len(semantics) - len(leading)))
        kernel = rewrites.with_params(kernel, compiler_params=dataclasses.replace(options, dimension_semantics=ordered))
    return rewrites.with_params(kernel, interpret=mode)


def _run(program: ProgramSummary, platform: Platform, mode: Any, inputs: dict[str, list[Any]]) -> None:
    announce("interpretation")
    traced = rewrites.as_on_chip(program.traced, platform.matmul_mantissa_bits)
    printed = io.StringIO()  # The TPU interpreter prints what is left in semaphores, and goes on.
    try:
        traced = bounds.with_constants_from_the_start(rewrites.with_sparse_groups(traced))
        traced = with_plain_loads(traced) if isinstance(platform.chip, TpuChip) else traced
        interpreted = rewrites.with_kernels(traced, lambda kernel: _for_interpreter(kernel, mode))
        function = slices.jit_on_devices(interpreted, traced.in_avals, traced.out_avals, jax.devices())
        memory, detector = jax_internals.TpuMemory(), RaceDetector()

        def run(arrays: list[Any], garbage: int) -> list[np.ndarray]:
            memory.garbage = garbage
            with (
                contextlib.redirect_stdout(printed),
                memory.interpreting(),
                jax_internals.detecting_races(detector.start_kernel),
            ):
                outputs = list(map(np.asarray, function(*arrays)))
                jax.effects_barrier()
            _refuse_hazards(detector, printed.getvalue())
            return outputs

        for number, (variant, arrays) in enumerate(inputs.items()):
            write_arrays(Path(), variant, outputs := run(arrays, number % 3))
        # Integers have no second variant on which other garbage could show.
        if all(one.dtype.kind in "biu" for one in arrays) and not all(map(_same_bytes, outputs, run(arrays, 1))):
            raise Rejected("wrong", "its result depends on memory that was never written")
    except Rejected:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if fault := _FAULT.search(str(error)):
            line = next(iter(lines_in(fault[0])), None)
            raise Rejected("wrong", f"the interpreter stopped it: {fault[0][:400]}", rule="bounds", line=line) from None
        # It compiled, so the shortcoming is the interpreter's.
        cause = RuntimeError(str(error).strip().splitlines()[-1]) if "calling callback" in str(error) else error
        raise rejection_for(cause, "interpretation", "unverified") from None


def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    return first.tobytes() == second.tobytes()


def _refuse_hazards(detector: RaceDetector, printed: str) -> None:
    if detector.race:
        sources = [access.source_info for access in detector.race if access.source_info]
        lines = sorted({jax_internals.line_in(KERNEL_FILE, source) for source in sources} - {0})
        where = f" (kernel.py, line{'s' * (len(lines) > 1)} {' and '.join(map(str, lines))})" if lines else ""
        raise Rejected(
            "wrong",
            f"a race: one buffer is written while it is read or written elsewhere{where}",
            rule="race",
            line=lines[-1] if lines else None,
            advice="Wait for a copy before using either of its ends, and mark an axis parallel only if it is.",
        )
    if "non-zero count" in printed:
        raise Rejected("wrong", "the kernel ends with a semaphore that nothing waited for", rule="race")
