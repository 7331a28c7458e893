"""The children that drive a real device. They are not confined, so they get traced programs and import no model."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.entries.on_device import measure_ceilings, start_device
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.optimization.profiling import STABLEHLO_FILE
from maxagent.optimization.subject import RUNNING_THE_ORIGINAL
from maxagent.optimization.worker import breakdown, programs
from maxagent.optimization.worker.comparison import Original, Patched, held_against
from maxagent.sandbox.child import announce


def profile(platform: dict[str, Any], traced: str, dtype: str, writes_stablehlo: bool) -> dict[str, Any]:
    """The `measurement` that `profiler.attribute` takes."""
    start_device()
    announce("loading the traced model")
    target = Platform(**platform)
    with jaxprs.as_chip(target):
        program = programs.read(traced, "forward", target)
        found = breakdown.measured(jaxpr_as_fun(program), programs.read_inputs(traced, program))
    if writes_stablehlo:
        Path(STABLEHLO_FILE).write_text(found.lowered.as_text())
    return {
        "breakdown": dataclasses.asdict(dataclasses.replace(found, lowered=None)),
        "ceilings": None if target.chip else vars(measure_ceilings(dtype)),
    }


def compare(platform: dict[str, Any], original: str, patched: str) -> dict[str, Any]:
    """Both run on the original's weights and inputs, which come from a process that imported no kernel."""
    start_device()
    target = Platform(**platform)
    with jaxprs.as_chip(target):
        announce(RUNNING_THE_ORIGINAL)
        arrays = programs.read_inputs(original, programs.read(original, "forward", target))
        forward, gradient = _read(original, ("forward", "gradient"), target)
        before = Original.compiled(forward, gradient, arrays)
        jax.block_until_ready(before.forward(*arrays))
        announce("running the patched model")
        after = Patched(*_read(patched, ("forward", "gradient", "audited"), target))
        return held_against(before, after, arrays, target, is_present=True)


def _read(folder: str, names: tuple[str, ...], target: Platform) -> list[programs.Function]:
    return [jaxpr_as_fun(programs.read(folder, name, target)) for name in names]
