"""The time of a launch, from its assembly and from what a sample of its workgroups did. docs/amd.md has the model."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from maxagent.judge.cost_model.amd.isa import ISSUE_CYCLES, Instruction, Kernel, Region
from maxagent.judge.cost_model.amd.tally import Tally
from maxagent.kernels.hardware import AmdChip

_SIMDS, _MOST_WAVES, _VGPRS, _VGPR_GRAIN = 4, 8, 512, 8
_LDS_LATENCY, _SCALAR_LATENCY = 100, 200
_SIMULATED_TRIPS = 3
_PRIOR = 1e-3  # How much a guess at a loop's trips weighs against the counts.


@dataclass(frozen=True)
class Constants:
    """Fitted by `evals/amd/amd_estimates.py`. Limits near each other add up as a norm of the order `overlap`."""

    launch_seconds: float = 2.5e-6
    memory_latency_cycles: float = 380
    cache_bytes_per_cycle: float = 33.5
    bandwidth_share: float = 0.79
    overlap: float = 2.7


@dataclass(frozen=True)
class Estimate:
    """`limits` has the seconds that each would take alone."""

    seconds: float
    limits: dict[str, float]
    waves_per_simd: float
    has_uncounted_loop: bool


def resident_workgroups(kernel: Kernel, waves: int, lds_bytes: int, chip: AmdChip) -> int:
    """How many fit in one compute unit at once."""
    per_simd = min(_MOST_WAVES, _VGPRS // (_VGPR_GRAIN * max(math.ceil(kernel.vgprs / _VGPR_GRAIN), 1)))
    return min(_SIMDS * per_simd // waves, 1024 * chip.lds_kib // max(lds_bytes, 1))


def fill_seconds(nbytes: int, chip: AmdChip) -> float:
    return Constants.launch_seconds + nbytes / (1e9 * chip.memory_gb_per_s * Constants.bandwidth_share)


class Launch:
    """All that the model needs, per wave."""

    def __init__(self, kernel: Kernel, tally: Tally, chip: AmdChip) -> None:
        self._chip, self._code, self._waves, self._workgroups = chip, kernel.code, tally.waves, tally.workgroups
        self._imbalance = tally.imbalance
        self._resident = resident_workgroups(kernel, tally.waves, max(kernel.lds_bytes, tally.lds_bytes), chip)
        self._counts = Counter({name: count / tally.sampled / tally.waves for name, count in tally.counts.items()})
        self._runs, self._has_uncounted_loop = _runs_of_regions(kernel.code, self._counts, tally)
        self._cycles: Counter[str] = Counter()
        for region, runs in self._runs.items():
            for one in region.own:
                self._cycles[one.unit] += runs * one.cycles  # type: ignore[assignment]
                if one.unit in ("load", "store") and not one.nbytes:  # A spill.
                    self._counts["sector bytes"] += runs * 256  # type: ignore[assignment]
        sizes = [buffer.size for buffer in tally.memory.buffers]
        # What is read again is taken to come from a cache.
        self._memory_bytes = sum(min(tally.total(moved), sizes[number]) for (_, number), moved in tally.moved.items())

    def estimate(self, constants: Constants = Constants()) -> Estimate:
        chip, cycles, waves = self._chip, self._cycles, self._waves
        cache_cycles = self._counts["sector bytes"] / constants.cache_bytes_per_cycle
        lds_cycles = max(self._counts["lds cycles"], cycles["lds"] / ISSUE_CYCLES)
        accesses = (cycles["load"] + cycles["store"]) / ISSUE_CYCLES
        alone = _Timeline(
            self._runs,
            constants.memory_latency_cycles,
            waves * cache_cycles / max(accesses, 1),
            waves * lds_cycles / max(cycles["lds"] / ISSUE_CYCLES, 1),
        ).length(self._code)

        def limits(together: int) -> dict[str, float]:
            per_simd = math.ceil(together * waves / _SIMDS)
            return {
                "latency": alone,
                "MFMA": per_simd * cycles["mfma"],
                "VALU": per_simd * (cycles["vector"] + cycles["mfma"] / 4),
                "LDS": together * waves * lds_cycles,
                "cache": together * waves * cache_cycles,
            }

        each = math.ceil(self._workgroups / chip.compute_units)
        together = min(each, self._resident)
        rounds = [(count, limits(size)) for count, size in ((each // together, together), (1, each % together)) if size]
        hertz = 1e9 * chip.clock_ghz
        in_cores = sum(count * _norm(list(one.values()), constants.overlap) for count, one in rounds) / hertz
        in_cores = max(in_cores, self._imbalance * _norm(list(limits(1).values()), constants.overlap) / hertz)
        in_memory = self._memory_bytes / (1e9 * chip.memory_gb_per_s * constants.bandwidth_share)
        return Estimate(
            constants.launch_seconds + _norm([in_cores, in_memory], constants.overlap),
            {name: sum(count * one[name] for count, one in rounds) / hertz for name in limits(1)}
            | {"memory": in_memory},
            self._resident * waves / _SIMDS,
            self._has_uncounted_loop,
        )


def _norm(limits: list[float], order: float) -> float:
    return float(np.linalg.norm(limits, order))


def _runs_of_regions(code: Region, counts: Counter[str], tally: Tally) -> tuple[dict[Region, float], bool]:
    """LLVM unrolls and peels loops, so their trips are those that make the assembly do what the interpreter counted."""
    regions = list(code.regions())
    anchors = (
        (counts["mfma"], lambda one: one.unit == "mfma"),
        (counts["barrier"], lambda one: one.unit == "barrier"),
        (counts["global load"], lambda one: one.nbytes * (one.unit == "load")),
        (counts["global store"] + counts["global atomic"], lambda one: one.nbytes * (one.unit == "store")),
    )
    held = np.array([[sum(map(measure, region.own)) for region in regions] for _, measure in anchors], float)
    wanted = np.array([count for count, _ in anchors], float)
    usable = held.any(axis=1) & (wanted > 0)
    guesses = np.array([1, *[max(tally.trips.values(), default=1)] * (len(regions) - 1)], float).clip(1)
    # The code outside all loops runs once, unless a branch skips it.
    trust = np.array([0.3, *[_PRIOR] * (len(regions) - 1)])
    rows = np.vstack([held[usable] / wanted[usable, None], np.diag(trust / guesses)])
    runs = nnls(rows, np.concatenate([np.ones(usable.sum()), trust]))[0]
    is_lost = [not held[usable, place].any() and len(list(one.regions())) == 1 for place, one in enumerate(regions)]
    return dict(zip(regions, runs.tolist(), strict=True)), any(is_lost[1:])


class _Timeline:
    """One wave with its SIMD to itself. Its accesses queue with those of its workgroup's other waves."""

    def __init__(self, runs: dict[Region, float], latency: float, cache_cycles: float, lds_cycles: float) -> None:
        self._runs, self._now, self._mfma_done = runs, 0.0, 0.0
        self._queues: dict[str, list[float]] = {"memory": [0.0], "lds": [0.0]}
        self._paths = {
            "load": ("memory", latency, cache_cycles),
            "store": ("memory", 0, cache_cycles),
            "lds": ("lds", _LDS_LATENCY, lds_cycles),
            "scalar load": ("lds", _SCALAR_LATENCY, 0),
        }

    def length(self, code: Region) -> float:
        self._repeat(code, self._runs[code])
        return max(self._now, self._mfma_done, self._queues["memory"][-1])

    def _repeat(self, region: Region, trips: float) -> None:
        simulated, last = min(math.ceil(trips), _SIMULATED_TRIPS), 0.0
        for _ in range(simulated):
            start = self._now
            for item in region.items:
                if isinstance(item, Region):
                    self._repeat(item, self._runs[item] / max(self._runs[region], 1e-3))
                else:
                    self._issue(item)
            last = self._now - start
        skipped = (trips - simulated) * last
        self._now, self._mfma_done = self._now + skipped, self._mfma_done + skipped
        self._queues = {name: [done + skipped for done in queue[-64:]] for name, queue in self._queues.items()}

    def _issue(self, one: Instruction) -> None:
        if one.unit == "wait":
            for queue, left in ((self._queues["memory"], one.loads_left), (self._queues["lds"], one.lds_left)):
                if left is not None and left < len(queue):
                    self._now = max(self._now, queue[-1 - left])
        elif one.unit == "mfma":
            self._now = max(self._now, self._mfma_done)
            self._mfma_done = self._now + one.cycles
        elif one.unit in self._paths:
            name, latency, cycles = self._paths[one.unit]
            self._queues[name].append(max(self._now + latency, self._queues[name][-1]) + cycles)
        self._now += ISSUE_CYCLES if one.unit == "mfma" else one.cycles
