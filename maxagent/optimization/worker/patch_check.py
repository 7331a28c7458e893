"""The confined children that import a model with and without a patch."""

import dataclasses

import jax

from maxagent.evidence import Basis
from maxagent.kernels.hardware import TpuChip
from maxagent.optimization.protocol.replies import PatchPassed, PatchRejected, TimeBreakdown
from maxagent.optimization.protocol.requests import PatchCheckRequest, PatchRequest
from maxagent.optimization.worker import breakdown, loading, programs
from maxagent.optimization.worker.auditing import audited
from maxagent.optimization.worker.comparison import (
    OriginalExecutables,
    PatchedFunctions,
    compare,
    gradient_of,
    tolerance_for,
)
from maxagent.optimization.worker.failures import explains_failure
from maxagent.optimization.worker.loading import LoadedSubject
from maxagent.sandbox.child import announce

_KERNEL_UNUSED = PatchRejected("the model does not trace the same twice, so the kernel was not used")


@explains_failure
def check_on_cpu(request: PatchCheckRequest) -> PatchPassed | PatchRejected:
    """Check a patch for the CPU, or for an absent TPU, whose kernels are interpreted and whose time is estimated."""
    model, chip = request.subject, request.platform.chip
    original = loading.load_model(model, model.root)
    timed, arrays = original.program()
    # The original is compiled before any kernel's code is imported.
    executables = OriginalExecutables.compile(timed, _gradient_of(original), arrays)
    loading.forget_project(model.root)
    patched = loading.load_model(model, request.patched_root)

    estimate = None
    if isinstance(chip, TpuChip) and not request.has_device:
        lowered, estimate = breakdown.estimate(*patched.program(), chip, request.basis, patched.dtype)
        if "tpu_custom_call" not in lowered.as_text():
            return PatchRejected(f"the program that was {request.basis} for the chip holds no kernel")
        _interpret_kernels_from_now_on()

    announce("running the patched model")
    tolerance = tolerance_for(arrays, runs_on_a_chip=chip is not None and request.has_device)
    check = compare(executables, _functions_of(patched, tolerance), arrays, tolerance, is_timed=request.has_device)
    if not _were_all_kernels_used():
        return _KERNEL_UNUSED
    if estimate and isinstance(check, PatchPassed):
        return _with_estimate(check, estimate, request.basis)
    return check


@explains_failure
def trace_original(request: PatchRequest) -> None:
    """Write the original's programs and inputs, which `on_device.check_patch` reads."""
    original = loading.load_model(request.subject, request.subject.root)
    announce("tracing")
    timed, arrays = original.program()
    programs.write_inputs(arrays)
    programs.write("timed", programs.trace(timed, arrays, request.platform))
    if gradient := _gradient_of(original):
        programs.write("gradient", programs.trace(gradient, arrays, request.platform))


@explains_failure
def trace_patched(request: PatchRequest) -> PatchRejected | None:
    """Write the patched model's programs, which `on_device.check_patch` reads."""
    patched = loading.load_model(request.subject, request.patched_root)
    announce("tracing")
    (_, arrays), platform = patched.program(), request.platform
    functions = _functions_of(patched, tolerance_for(arrays, runs_on_a_chip=platform.chip is not None))
    programs.write("timed", programs.trace(functions.timed, arrays, platform))
    if functions.gradient:
        programs.write("gradient", programs.trace(functions.gradient, arrays, platform))
    programs.write("audited", programs.trace(functions.audited, arrays, platform))
    return None if _were_all_kernels_used() else _KERNEL_UNUSED


def _functions_of(patched: LoadedSubject, tolerance: float) -> PatchedFunctions:
    timed, _ = patched.program()
    return PatchedFunctions(timed, _gradient_of(patched), audited(timed, tolerance))


def _gradient_of(model: LoadedSubject) -> programs.Function | None:
    return None if model.trains else gradient_of(model.forward, model.arrays)


def _interpret_kernels_from_now_on() -> None:
    for kernel in programs.kernels_of_the_patch():
        kernel.interprets = True
    jax.clear_caches()  # Or the trace for the chip would be run here.


def _were_all_kernels_used() -> bool:
    return all(kernel.uses for kernel in programs.kernels_of_the_patch())


def _with_estimate(passed: PatchPassed, estimate: TimeBreakdown, basis: Basis) -> PatchPassed:
    verb = "compiles" if basis == "compiled" else "lowers"
    checks = [f"it {verb} for the chip, and was interpreted on the CPU for the other checks"]
    if estimate.notes:
        checks.append("the rest of the model's time is a lower bound, so the gain may be smaller")
    return dataclasses.replace(passed, checks=checks + passed.checks, estimated_time_ms=1e3 * estimate.total_seconds)
