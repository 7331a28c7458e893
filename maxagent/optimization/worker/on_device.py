"""The children that drive a real device. They are not confined, so they get traced programs and import no model."""

from pathlib import Path

import jax
from jax.extend.core import jaxpr_as_fun

from maxagent.judge.worker.public import as_chip, measure_ceilings, start_device
from maxagent.optimization.protocol.names import RUNNING_THE_ORIGINAL, STABLEHLO_FILE
from maxagent.optimization.protocol.replies import DeviceTimes, PatchPassed, PatchRejected
from maxagent.optimization.protocol.requests import DevicePatchCheckRequest, DeviceProfileRequest
from maxagent.optimization.worker import breakdown, programs
from maxagent.optimization.worker.comparison import OriginalExecutables, PatchedFunctions, compare, tolerance_for
from maxagent.sandbox.child import announce


def time_operations(request: DeviceProfileRequest) -> DeviceTimes:
    """Time a traced subject, operation by operation."""
    start_device()
    announce("loading the traced model")
    platform, folder = request.platform, request.traced_folder
    with as_chip(platform):
        program = programs.read(folder, "timed", platform)
        timed = breakdown.measure(jaxpr_as_fun(program), programs.read_inputs(folder, program))
    if request.writes_stablehlo:
        Path(STABLEHLO_FILE).write_text(timed.lowered.as_text())
    return DeviceTimes(timed.breakdown, ceilings=None if platform.chip else measure_ceilings(request.dtype))


def check_patch(request: DevicePatchCheckRequest) -> PatchPassed | PatchRejected:
    """Run both models on the original's weights and inputs, which come from a process that imported no kernel."""
    start_device()
    platform = request.platform

    def gradient_in(folder: Path) -> programs.Function | None:
        return None if request.train else jaxpr_as_fun(programs.read(folder, "gradient", platform))

    with as_chip(platform):
        announce(RUNNING_THE_ORIGINAL)
        timed = programs.read(request.original_folder, "timed", platform)
        arrays = programs.read_inputs(request.original_folder, timed)
        original = OriginalExecutables.compile(jaxpr_as_fun(timed), gradient_in(request.original_folder), arrays)
        jax.block_until_ready(original.timed(*arrays))

        announce("running the patched model")
        patched = PatchedFunctions(
            timed=jaxpr_as_fun(programs.read(request.patched_folder, "timed", platform)),
            gradient=gradient_in(request.patched_folder),
            audited=jaxpr_as_fun(programs.read(request.patched_folder, "audited", platform)),
        )
        tolerance = tolerance_for(arrays, runs_on_a_chip=platform.chip is not None)
        return compare(original, patched, arrays, tolerance, is_timed=True)
