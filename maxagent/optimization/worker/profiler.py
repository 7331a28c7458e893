"""The confined children that trace a subject and find its hot spots."""

import contextlib
from pathlib import Path
from typing import Any

from maxagent.judge.worker.public import measure_ceilings
from maxagent.kernels.hardware import Ceilings, TpuChip
from maxagent.optimization.protocol.names import STABLEHLO_FILE
from maxagent.optimization.protocol.profiles import HotSpot
from maxagent.optimization.protocol.replies import ProfileReply, TimeBreakdown, TracedSubject
from maxagent.optimization.protocol.requests import (
    AttributionRequest,
    ModelSubject,
    ProfileRequest,
    Subject,
    SubjectRequest,
)
from maxagent.optimization.worker import breakdown, loading, programs
from maxagent.optimization.worker.coverage import OtherGradient, cover
from maxagent.optimization.worker.failures import explains_failure
from maxagent.optimization.worker.hot_spots import TimeAttribution
from maxagent.optimization.worker.probes import Probes
from maxagent.optimization.worker.resizing import traces_at_other_sizes
from maxagent.optimization.worker.workloads import RegionInput
from maxagent.sandbox.child import announce


@explains_failure
def profile(request: ProfileRequest) -> ProfileReply:
    """Profile a subject on the CPU, or for a TPU that is absent."""
    probed, chip = _ProbedSubject(request.subject), request.platform.chip
    if isinstance(chip, TpuChip) and not request.has_device:
        timed = breakdown.estimate(probed.function, probed.arrays, chip, request.basis, probed.dtype)
    else:
        timed = breakdown.measure(probed.function, probed.arrays)
    if request.writes_stablehlo:
        Path(STABLEHLO_FILE).write_text(timed.lowered.as_text())
    ceilings = chip.ceilings(probed.dtype) if chip else measure_ceilings(probed.dtype)
    return probed.report(timed.breakdown, ceilings)


@explains_failure
def trace_for_a_device(request: SubjectRequest) -> TracedSubject:
    """Write the program and the inputs that `on_device.time_operations` reads."""
    probed = _ProbedSubject(request.subject)
    announce("tracing")
    programs.write("timed", programs.trace(probed.function, probed.arrays, request.platform))
    programs.write_inputs(probed.arrays)
    return TracedSubject(probed.dtype)


@explains_failure
def attribute_times(request: AttributionRequest) -> ProfileReply:
    """Charge a device's times to the subject's lines."""
    probed, chip = _ProbedSubject(request.subject), request.platform.chip
    # Tracing it again numbers the probes' calls as they are in the program that the device ran.
    programs.trace(probed.function, probed.arrays, request.platform)
    ceilings = chip.ceilings(probed.dtype) if chip else request.times.ceilings
    assert ceilings is not None
    return probed.report(request.times.breakdown, ceilings)


class _ProbedSubject:
    """A subject with probes in its code. Trace `function` once, and then `report`."""

    def __init__(self, subject: Subject) -> None:
        self._probes = Probes()
        if isinstance(subject, ModelSubject):
            self._loaded = loading.load_model(subject, subject.root, self._probes.instrument)
        else:
            self._loaded = loading.load_workload(subject, self._probes.instrument)
        self.function, self.arrays = self._loaded.program(self._recorded_forward)
        self.dtype = self._loaded.dtype

    def _recorded_forward(self, *tracers: Any) -> list[Any]:
        loaded = self._loaded
        weights = dict(zip(map(id, tracers), loaded.arrays[: loaded.weight_count], strict=False))
        with self._probes.recording(lambda module: loaded.module_names.get(id(module)), weights):
            return loaded.forward(*tracers)

    def report(self, times: TimeBreakdown, ceilings: Ceilings) -> ProfileReply:
        self._probes.count_calls(self._loaded.forward, self._loaded.arrays)
        attribution = TimeAttribution(times, self._probes.calls, ceilings, train=self._loaded.trains)
        return ProfileReply(
            time_ms=1e3 * times.total_seconds,
            peak_memory_bytes=times.peak_bytes,
            hot_spots=self._hot_spots(attribution),
            fusions=attribution.fusions(),
            notes=times.notes,
        )

    def _hot_spots(self, attribution: TimeAttribution) -> list[HotSpot]:
        loaded, regions = self._loaded, attribution.worthwhile()
        if not regions:
            return []
        announce("tracing the hot spots at other sizes")
        traces = traces_at_other_sizes(self._probes, loaded.forward, loaded.arrays, loaded.weight_count, regions)
        seen = self._probes.integers_and_masks(loaded.forward, loaded.arrays, regions)
        spots = []
        for region in regions:
            inputs = [
                RegionInput(seen.get((region, place), weight), is_weight=weight is not None)
                for place, weight in enumerate(region.weights)
            ]
            # One in a branch that the example does not take shows no values for its integers.
            if all(inputs[place].seen is not None for place in region.places_of_integers):
                with contextlib.suppress(OtherGradient):
                    covered = cover(region.site, inputs, traces[region], train=loaded.trains)
                    spots.append(attribution.hot_spot(region, *covered))
        return spots
