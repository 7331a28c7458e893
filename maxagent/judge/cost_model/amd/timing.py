"""The time of a launch: the limits that a compute unit meets at its occupancy, blended with that of main memory."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from maxagent.judge.cost_model.amd.isa import ISSUE_CYCLES, WAVE_LANES, AssembledKernel, Unit
from maxagent.judge.cost_model.amd.launch import LaunchSummary
from maxagent.judge.cost_model.amd.loop_trips import fit_region_runs
from maxagent.judge.cost_model.amd.wave_latency import AccessCycles, wave_cycles
from maxagent.kernels.hardware import AmdChip

Limit = Literal["latency", "MFMA", "VALU", "LDS", "cache", "memory"]

_SIMDS_PER_UNIT = 4
_MOST_WAVES_PER_SIMD = 8
_VGPRS_PER_SIMD = 512
_VGPR_GRANULE = 8  # A wave is allotted a multiple of this many registers.
_SPILL_BYTES = 4 * WAVE_LANES  # A spill moves one register.


@dataclass(frozen=True)
class AmdConstants:
    """Constants that were fitted to published timings. `docs/amd.md` describes the fit."""

    launch_seconds: float = 2.5e-6
    memory_latency_cycles: float = 380
    cache_bytes_per_cycle: float = 33.5
    bandwidth_share: float = 0.79
    overlap: float = 2.7  # Limits that are near each other add up as a norm of this order.


FITTED = AmdConstants()


@dataclass(frozen=True)
class LaunchEstimate:
    """The estimated time of one launch. `limits` has the seconds that each limit would take alone."""

    seconds: float
    limits: dict[Limit, float]
    waves_per_simd: float
    has_uncounted_loop: bool


def resident_workgroups(kernel: AssembledKernel, waves_per_workgroup: int, lds_bytes: int, chip: AmdChip) -> int:
    """How many workgroups fit in one compute unit at once, by their registers and their LDS."""
    allotted_vgprs = _VGPR_GRANULE * max(math.ceil(kernel.vgprs / _VGPR_GRANULE), 1)
    waves_per_simd = min(_MOST_WAVES_PER_SIMD, _VGPRS_PER_SIMD // allotted_vgprs)
    by_registers = _SIMDS_PER_UNIT * waves_per_simd // waves_per_workgroup
    by_lds = 1024 * chip.lds_kib // max(lds_bytes, 1)
    return min(by_registers, by_lds)


def fill_seconds(nbytes: int, chip: AmdChip) -> float:
    """The time of a launch that sets a buffer to one value."""
    return FITTED.launch_seconds + _memory_seconds(nbytes, chip, FITTED)


def estimate_launch(
    kernel: AssembledKernel, launch: LaunchSummary, chip: AmdChip, constants: AmdConstants = FITTED
) -> LaunchEstimate:
    """Estimate the time of one launch of a kernel."""
    wave = _wave_demand(kernel, launch, constants)
    waves = launch.waves_per_workgroup
    resident = resident_workgroups(kernel, waves, max(kernel.lds_bytes, launch.lds_bytes), chip)
    hertz = 1e9 * chip.clock_ghz

    blended_cycles = 0.0
    limit_cycles: dict[Limit, float] = collections.defaultdict(float)
    for rounds, workgroups in _rounds(math.ceil(launch.workgroups / chip.compute_units), resident):
        limits = _limits(wave, workgroups, waves)
        blended_cycles += rounds * _blend(limits.values(), constants)
        for limit, cycles in limits.items():
            limit_cycles[limit] += rounds * cycles
    busiest_workgroup_cycles = launch.imbalance * _blend(_limits(wave, 1, waves).values(), constants)

    compute_seconds = max(blended_cycles, busiest_workgroup_cycles) / hertz
    limit_seconds = {limit: cycles / hertz for limit, cycles in limit_cycles.items()}
    limit_seconds["memory"] = _memory_seconds(launch.memory_bytes, chip, constants)
    return LaunchEstimate(
        seconds=constants.launch_seconds + _blend([compute_seconds, limit_seconds["memory"]], constants),
        limits=limit_seconds,
        waves_per_simd=resident * waves / _SIMDS_PER_UNIT,
        has_uncounted_loop=wave.has_uncounted_loop,
    )


@dataclass(frozen=True)
class _WaveDemand:
    """The cycles that one wave takes of each part of a compute unit, and its `latency` when it runs alone."""

    latency: float
    mfma: float
    vector: float
    lds: float
    cache: float
    has_uncounted_loop: bool


def _wave_demand(kernel: AssembledKernel, launch: LaunchSummary, constants: AmdConstants) -> _WaveDemand:
    fit = fit_region_runs(kernel.code, launch)
    unit_cycles: dict[Unit, float] = collections.defaultdict(float)
    sector_bytes = launch.per_wave.sector_bytes
    for region, runs in fit.runs.items():
        for instruction in region.own_instructions:
            unit_cycles[instruction.unit] += runs * instruction.cycles
            if instruction.is_spill:  # The interpreter does not see these.
                sector_bytes += runs * _SPILL_BYTES

    memory_accesses = (unit_cycles["load"] + unit_cycles["store"]) / ISSUE_CYCLES
    lds_accesses = unit_cycles["lds"] / ISSUE_CYCLES
    cache_cycles = sector_bytes / constants.cache_bytes_per_cycle
    lds_cycles = max(launch.per_wave.lds_cycles, lds_accesses)
    access_cycles = AccessCycles(
        memory_latency=constants.memory_latency_cycles,
        per_memory_access=launch.waves_per_workgroup * cache_cycles / max(memory_accesses, 1),
        per_lds_access=launch.waves_per_workgroup * lds_cycles / max(lds_accesses, 1),
    )
    return _WaveDemand(
        latency=wave_cycles(kernel.code, fit.runs, access_cycles),
        mfma=unit_cycles["mfma"],
        vector=unit_cycles["vector"] + unit_cycles["mfma"] / 4,  # An MFMA holds the vector unit for part of its time.
        lds=lds_cycles,
        cache=cache_cycles,
        has_uncounted_loop=fit.has_uncounted_loop,
    )


def _rounds(workgroups: int, resident: int) -> list[tuple[int, int]]:
    """The rounds in which a compute unit runs its workgroups, as pairs of how many rounds and how many in each."""
    together = min(workgroups, resident)
    full_rounds, left_over = divmod(workgroups, together)
    return [(full_rounds, together), (1, left_over)] if left_over else [(full_rounds, together)]


def _limits(wave: _WaveDemand, workgroups: int, waves_per_workgroup: int) -> dict[Limit, float]:
    """The cycles that each limit would take alone, when a compute unit runs so many workgroups together."""
    waves = workgroups * waves_per_workgroup
    waves_per_simd = math.ceil(waves / _SIMDS_PER_UNIT)
    return {
        "latency": wave.latency,
        "MFMA": waves_per_simd * wave.mfma,
        "VALU": waves_per_simd * wave.vector,
        "LDS": waves * wave.lds,
        "cache": waves * wave.cache,
    }


def _blend(limits: Iterable[float], constants: AmdConstants) -> float:
    """The largest limit, and a little more for each other one that comes near it."""
    return float(np.linalg.norm(list(limits), constants.overlap))


def _memory_seconds(nbytes: float, chip: AmdChip, constants: AmdConstants) -> float:
    return nbytes / (1e9 * chip.memory_gb_per_s * constants.bandwidth_share)
