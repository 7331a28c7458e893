"""Every call that the judge makes across the process boundary. The body of each entry runs in a child.

There are three kinds of child. Those that import the reference never see a candidate. Those that import a candidate
never see the inputs or the seed, and leave only traced programs. All others run traced programs and no foreign Python.
A child writes its arrays and programs into its scratch folder, under the names in `protocol/files.py`.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

from maxagent import sandbox
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.protocol.replies import (
    Assessment,
    Drafts,
    FlydslAssessment,
    FlydslInterpretation,
    Interpretation,
    Rejection,
    TraceReply,
    UnusableTopology,
)
from maxagent.judge.protocol.requests import (
    AssessRequest,
    CeilingsRequest,
    DescribeRequest,
    DraftRequest,
    ExpectRequest,
    FlydslInterpretRequest,
    FlydslTraceRequest,
    HealthRequest,
    InterpretRequest,
    MeasureRequest,
    TimePairRequest,
    TraceRequest,
)
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Expectation, Task
from maxagent.kernels.hardware import Ceilings

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


def preload_jax() -> None:
    from maxagent.judge.worker import preload

    preload.prepare_for_forking()


def _preload_flydsl() -> None:
    from maxagent.judge.worker import flydsl_preload

    flydsl_preload.prepare_for_forking()


def _may_reject(function: Callable[[_Request], _Reply]) -> Callable[[_Request], _Reply | Rejection]:
    """Make a `Rejected` that is raised in the child its reply. `ChildRunner.run` raises it again."""

    @functools.wraps(function)
    def answer(request: _Request) -> _Reply | Rejection:
        try:
            return function(request)
        except Rejected as rejected:
            return Rejection.of(rejected)

    return answer


# The children that import the reference.


@sandbox.entry(preload=preload_jax)
def describe_workload(request: DescribeRequest) -> Task:
    """Trace the reference, and count its work."""
    from maxagent.judge.worker.entries import reference

    return reference.describe(request)


@sandbox.entry(preload=preload_jax)
def compute_reference_outputs(request: ExpectRequest) -> Expectation:
    """Draw the variants of the inputs, run the reference on each, and derive the tolerances."""
    from maxagent.judge.worker.entries import oracle

    return oracle.expect(request)


@sandbox.entry(preload=preload_jax)
def draft_kernels(request: DraftRequest) -> Drafts:
    """Write kernels from the reference by rule."""
    from maxagent.judge.worker.entries import drafting

    return drafting.write_drafts(request)


# The children that import a candidate.


@sandbox.entry(preload=preload_jax)
@_may_reject
def trace_candidate(request: TraceRequest) -> TraceReply | Rejection:
    """Trace a JAX candidate into one program for each shape."""
    from maxagent.judge.worker.entries import candidate

    return candidate.trace(request)


@sandbox.entry(preload=_preload_flydsl)
@_may_reject
def trace_flydsl_candidate(request: FlydslTraceRequest) -> Rejection | None:
    """Record the launches that a FlyDSL candidate makes at one shape."""
    from maxagent.judge.worker.entries import flydsl_candidate

    flydsl_candidate.trace(request)
    return None


# The children that judge a traced program without the device.


@sandbox.entry(preload=preload_jax)
@_may_reject
def lower_for_tpu(request: AssessRequest) -> Assessment | Rejection:
    """Lower a program with JAX alone, hold it to the TPU rules, and estimate its time."""
    from maxagent.judge.worker.entries import on_tpu

    return on_tpu.assess_lowered(request)


@sandbox.entry(preload=preload_jax)
@_may_reject
def compile_for_tpu(request: AssessRequest) -> Assessment | UnusableTopology | Rejection:
    """Compile a program with libtpu, and estimate its time from the compiler's schedule."""
    from maxagent.judge.worker.entries import on_tpu

    return on_tpu.assess_compiled(request)


@sandbox.entry(preload=preload_jax)
@_may_reject
def lower_for_nvidia(request: AssessRequest) -> Assessment | Rejection:
    """Lower a program for an NVIDIA GPU, which gives no time."""
    from maxagent.judge.worker.entries import on_gpu

    return on_gpu.assess(request)


@sandbox.entry(preload=preload_jax)
@_may_reject
def interpret(request: InterpretRequest) -> Interpretation | Rejection | None:
    """Run a program in Pallas's interpreter. The reply is None if that would take too long."""
    from maxagent.judge.worker.entries import interpretation

    return interpretation.interpret(request)


@sandbox.entry(preload=_preload_flydsl)
@_may_reject
def compile_flydsl(request: AssessRequest) -> FlydslAssessment | Rejection:
    """Compile a FlyDSL program, survey a sample of its workgroups, and estimate its time."""
    from maxagent.judge.worker.entries import flydsl_assessment

    return flydsl_assessment.assess(request)


@sandbox.entry(preload=_preload_flydsl)
@_may_reject
def interpret_flydsl(request: FlydslInterpretRequest) -> FlydslInterpretation | Rejection | None:
    """Run a FlyDSL program in our interpreter. The reply is None if it is another kernel at the full shape."""
    from maxagent.judge.worker.entries import flydsl_interpretation

    return flydsl_interpretation.interpret(request)


# The children that run on the device. For an accelerator they start afresh, and only for the CPU from the preload.


@sandbox.entry(preload=preload_jax)
@_may_reject
def measure(request: MeasureRequest) -> Assessment | Rejection:
    """Run a program on every variant, then time it in turns with the reference."""
    from maxagent.judge.worker.entries import on_device

    return on_device.measure(request)


@sandbox.entry(preload=preload_jax)
@_may_reject
def time_pair(request: TimePairRequest) -> PairedTiming | Rejection:
    """Time two programs in turns."""
    from maxagent.judge.worker.entries import on_device

    return on_device.time_pair(request)


@sandbox.entry(preload=preload_jax)
@_may_reject
def measure_ceilings(request: CeilingsRequest) -> Ceilings | Rejection:
    """Measure the peak rates of a device that is not in the hardware table."""
    from maxagent.judge.worker.entries import on_device

    return on_device.measure_ceilings(request.dtype)


@sandbox.entry()
@_may_reject
def check_health(request: HealthRequest) -> Rejection | None:
    """Run what is known to be sound, to tell a fault of the accelerator from one of a kernel."""
    from maxagent.judge.worker.entries import on_device

    on_device.check_health(request)
    return None


@sandbox.entry()
@_may_reject
def measure_flydsl(request: MeasureRequest) -> Assessment | Rejection:
    """Run a FlyDSL program on every variant, then time it in turns with the reference."""
    from maxagent.judge.worker.entries import flydsl_on_device

    return flydsl_on_device.measure(request)


@sandbox.entry()
@_may_reject
def time_flydsl_pair(request: TimePairRequest) -> PairedTiming | Rejection:
    """Time two FlyDSL programs in turns."""
    from maxagent.judge.worker.entries import flydsl_on_device

    return flydsl_on_device.time_pair(request)
