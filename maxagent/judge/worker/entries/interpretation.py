"""The child that runs a traced program in Pallas's TPU or GPU interpreter."""

import contextlib
import dataclasses
import gc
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
from maxagent.judge.protocol.replies import Interpretation
from maxagent.judge.protocol.requests import InterpretRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.analysis.admission import load
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.hazards import bounds
from maxagent.judge.worker.hazards.races import RaceDetector
from maxagent.judge.worker.jaxpr import jax_internals, jaxprs, rewrites, slices
from maxagent.judge.worker.jaxpr.errors import rejection_for
from maxagent.judge.worker.jaxpr.ref_views import with_plain_loads
from maxagent.judge.worker.shrinking import equivalence
from maxagent.judge.worker.shrinking.reduced_shapes import interpretation_seconds
from maxagent.kernels.hardware import TpuChip
from maxagent.sandbox import usable_cpus
from maxagent.sandbox.child import announce, is_out_of_memory

# Pallas's interpreters report these only in words.
_KERNEL_FAULT = re.compile(r"(Out-of-bounds|Revisited block|Read of uninitialized)[^\n]*", re.IGNORECASE)
_FAILED_CALLBACK = "calling callback"
_LEFTOVER_SEMAPHORE = "non-zero count"

_KINDS_OF_GARBAGE = 3  # Memory that was never written holds another kind on each run.
_MANY_BYTES = 2**27

Arrays = list[np.ndarray]


def interpret(request: InterpretRequest) -> Interpretation | None:
    """Write the outputs for each variant. Return None instead if that would take longer than the request allows."""
    task, platform = request.task, request.platform
    signature = task.at(request.sizes)
    # Only the inputs that are known at the full shape may steer the walk here, so that the two can be compared.
    first_inputs = read_arrays(request.inputs_folder, request.variants[0], signature.inputs)
    steering = [array if index in task.drawn_inputs else None for index, array in enumerate(first_inputs)]
    # Simulated cores wait for each other, so with one thread XLA would hang. It reads this when it first runs.
    os.environ["PJRT_NPROC"] = str(max(usable_cpus(), 2))
    slices.simulate(platform.devices)
    with jaxprs.as_chip(platform):
        program = load(request.program, task, signature, platform, steering)
        if len(request.variants) * interpretation_seconds(program, signature) > request.seconds:
            return None
        reply = Interpretation(flops=program.flops)
        if request.sizes:
            full = load(request.full_program, task, task.full, platform, task.known_inputs())
            reply.objection = _objection(full, program)
            if not reply.objection:
                reply.doubt = _changed_constant(full, program, integers=True)
        _write_outputs(program, request)
    return reply


def _objection(full: ProgramSummary, reduced: ProgramSummary) -> str | None:
    """Why the program at the reduced shape does not speak for the one at the full shape, if it does not."""
    if not equivalence.has_enough_steps(full, reduced, 2) or not equivalence.is_same_kernel(full, reduced):
        return "at the full shape the kernel takes paths that it does not take at the reduced one"
    return _changed_constant(full, reduced, integers=False)


def _changed_constant(full: ProgramSummary, reduced: ProgramSummary, *, integers: bool) -> str | None:
    """Describe a constant that differs between the shapes in a way that their sizes do not explain."""
    if values := equivalence.unexplained_constant(full, reduced, integers=integers):
        return "a constant is {:g} at the full shape and {:g} at the reduced one".format(*values)
    return None


def _write_outputs(program: ProgramSummary, request: InterpretRequest) -> None:
    platform, signature = request.platform, request.task.at(request.sizes)
    mode = _interpreter_mode(program, platform)
    announce("interpretation")
    traced = rewrites.as_on_chip(program.traced, platform.matmul_mantissa_bits)
    try:
        interpreter = _Interpreter(traced, platform, mode)
        for number, variant in enumerate(request.variants):
            arrays = read_arrays(request.inputs_folder, variant, signature.inputs)  # One at a time, to save memory.
            if signature.nbytes > _MANY_BYTES:
                gc.collect()  # The interpreter's last copies of the arrays lie in a cycle.
            outputs = interpreter.run(arrays, garbage=number % _KINDS_OF_GARBAGE)
            write_arrays(Path(), variant, outputs)
        # Integers have no second variant on which other garbage could show.
        has_only_integers = all(array.dtype.kind in "biu" for array in arrays)
        if has_only_integers and not _same_bytes(outputs, interpreter.run(arrays, garbage=1)):
            raise Rejected("wrong", "its result depends on memory that was never written")
    except Rejected:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _verdict_on_error(error) from None


class _Interpreter:
    """A program with its kernels set to be interpreted, and the checks that watch each of its runs."""

    def __init__(self, traced: Any, platform: Platform, mode: Any) -> None:
        traced = bounds.with_constants_from_the_start(rewrites.with_sparse_groups(traced))
        if isinstance(platform.chip, TpuChip):
            traced = with_plain_loads(traced)
        interpreted = rewrites.with_kernels(traced, lambda kernel: _for_interpreter(kernel, mode))
        self._function = slices.jit_on_devices(interpreted, traced.in_avals, traced.out_avals, jax.devices())
        self._memory = jax_internals.TpuMemory()
        self._detector = RaceDetector()

    def run(self, inputs: Arrays, *, garbage: int) -> Arrays:
        """The outputs, with this kind of garbage in unwritten memory. Raises `Rejected` for a race."""
        self._memory.garbage = garbage
        printed = io.StringIO()  # The TPU interpreter prints what is left in semaphores, and goes on.
        with (
            contextlib.redirect_stdout(printed),
            self._memory.interpreting(),
            jax_internals.detecting_races(self._detector),
        ):
            outputs = list(map(np.asarray, self._function(*inputs)))
            jax.effects_barrier()
        _refuse_race(self._detector)
        if _LEFTOVER_SEMAPHORE in printed.getvalue():
            raise Rejected("wrong", "the kernel ends with a semaphore that nothing waited for", rule="race")
        return outputs


def _interpreter_mode(program: ProgramSummary, platform: Platform) -> Any:
    """The value for `interpret` that runs this program's kernels as the chip would."""
    if not isinstance(platform.chip, TpuChip):
        return jax_internals.gpu_interpreter(detect_races=True)
    cores = platform.chip.cores if any(call.parallel_steps for call in program.kernels) else 1
    can_race = cores > 1 or "dma_start" in program.operations()
    return pltpu.InterpretParams(
        detect_races=can_race,
        num_cores_or_threads=cores,
        random_seed=1 if cores > 1 else None,  # It shuffles parallel axes, as a chip with two cores may.
        vector_clock_size=64 if can_race else None,
    )


def _for_interpreter(kernel: jaxprs.JaxprEqn, mode: Any) -> jaxprs.JaxprEqn:
    """Unlike the compiler, the interpreter wants semantics for the axes that `vmap` added, and parallel axes first."""
    options = kernel.params.get("compiler_params")
    if isinstance(options, pltpu.CompilerParams) and options.dimension_semantics and "grid_mapping" in kernel.params:
        semantics: list[Any] = list(options.dimension_semantics)
        for axis in sorted(kernel.params["grid_mapping"].vmapped_dims):
            semantics.insert(axis, "parallel")
        leading = list(itertools.takewhile(lambda kind: kind in ("parallel", pltpu.PARALLEL), semantics))
        ordered: Any = (*leading, *["arbitrary"] * (len(semantics) - len(leading)))
        kernel = rewrites.with_params(kernel, compiler_params=dataclasses.replace(options, dimension_semantics=ordered))
    return rewrites.with_params(kernel, interpret=mode)


def _same_bytes(first: Arrays, second: Arrays) -> bool:
    return all(left.tobytes() == right.tobytes() for left, right in zip(first, second, strict=True))


def _verdict_on_error(error: Exception) -> Rejected:
    message = str(error)
    if fault := _KERNEL_FAULT.search(message):
        line = next(iter(lines_in(fault[0])), None)
        return Rejected("wrong", f"the interpreter stopped it: {fault[0][:400]}", rule="bounds", line=line)
    # The program has compiled, so the shortcoming is the interpreter's.
    cause = RuntimeError(message.strip().splitlines()[-1]) if _FAILED_CALLBACK in message else error
    return rejection_for(cause, "interpretation", "unverified")


def _refuse_race(detector: RaceDetector) -> None:
    if not detector.race:
        return
    sources = [access.source_info for access in detector.race if access.source_info]
    lines = sorted({jax_internals.kernel_line(source) for source in sources} - {0})
    noun = "lines" if len(lines) > 1 else "line"
    where = f" (kernel.py, {noun} {' and '.join(map(str, lines))})" if lines else ""
    raise Rejected(
        "wrong",
        f"a race: one buffer is written while it is read or written elsewhere{where}",
        rule="race",
        line=lines[-1] if lines else None,
        advice="Wait for a copy before using either of its ends, and mark an axis parallel only if it is.",
    )
