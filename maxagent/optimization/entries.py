"""Every call that the optimizer makes across the process boundary. The body of each entry runs in a child.

A child that imports the user's model is confined, so its JAX has only the CPU. One that drives an accelerator cannot be
confined, so it gets only traced programs and raw arrays. Work for an accelerator therefore takes several children.
"""

from maxagent import sandbox
from maxagent.optimization.protocol.replies import (
    DeviceTimes,
    PatchPassed,
    PatchRejected,
    ProfileReply,
    SubjectRefused,
    TracedSubject,
)
from maxagent.optimization.protocol.requests import (
    AttributionRequest,
    DevicePatchCheckRequest,
    DeviceProfileRequest,
    PatchCheckRequest,
    PatchRequest,
    ProfileRequest,
    SubjectRequest,
)


def _preload() -> None:
    """This must not start a back end, which would not survive the fork."""
    from maxagent.optimization.worker import patch_check, profiler  # noqa: F401
    from maxagent.sandbox.worker.lowering import share_contexts

    share_contexts()


# For the CPU, or for a TPU that is absent.


@sandbox.entry(preload=_preload)
def profile(request: ProfileRequest) -> ProfileReply | SubjectRefused:
    """Time or estimate a subject, and find its hot spots."""
    from maxagent.optimization.worker import profiler

    return profiler.profile(request)


@sandbox.entry(preload=_preload)
def check_patch(request: PatchCheckRequest) -> PatchPassed | PatchRejected | SubjectRefused:
    """Hold a patched model against its original, and time or estimate it."""
    from maxagent.optimization.worker import patch_check

    return patch_check.check_on_cpu(request)


# The three steps of a profile on an accelerator.


@sandbox.entry(preload=_preload)
def trace_subject(request: SubjectRequest) -> TracedSubject | SubjectRefused:
    """Write the subject's program and inputs into the scratch folder."""
    from maxagent.optimization.worker import profiler

    return profiler.trace_for_a_device(request)


@sandbox.entry()
def time_on_device(request: DeviceProfileRequest) -> DeviceTimes:
    """Time each operation of that program."""
    from maxagent.optimization.worker import on_device

    return on_device.time_operations(request)


@sandbox.entry(preload=_preload)
def attribute_times(request: AttributionRequest) -> ProfileReply | SubjectRefused:
    """Charge those times to the subject's lines, and find its hot spots."""
    from maxagent.optimization.worker import profiler

    return profiler.attribute_times(request)


# The three steps of a patch's check on an accelerator.


@sandbox.entry(preload=_preload)
def trace_original(request: PatchRequest) -> SubjectRefused | None:
    """Write the original model's programs and inputs into the scratch folder. No kernel is imported."""
    from maxagent.optimization.worker import patch_check

    return patch_check.trace_original(request)


@sandbox.entry(preload=_preload)
def trace_patched(request: PatchRequest) -> PatchRejected | SubjectRefused | None:
    """Write the patched model's programs into the scratch folder."""
    from maxagent.optimization.worker import patch_check

    return patch_check.trace_patched(request)


@sandbox.entry()
def check_patch_on_device(request: DevicePatchCheckRequest) -> PatchPassed | PatchRejected:
    """Hold the patched model's programs against the original's, and time both."""
    from maxagent.optimization.worker import on_device

    return on_device.check_patch(request)
