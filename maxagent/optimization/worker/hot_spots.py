"""Charging a program's time to a model's lines, and choosing the regions that are most worth a kernel."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from maxagent.judge.worker.public import byte_count, summarise
from maxagent.kernels.hardware import Ceilings
from maxagent.kernels.worker.drafter import CannotDraft, Names
from maxagent.optimization.protocol.profiles import Cost, FusionCost, HotSpot
from maxagent.optimization.protocol.replies import TimeBreakdown
from maxagent.optimization.worker.probes import ProbeCall, ProbedRegion
from maxagent.optimization.worker.workloads import kind_of, workload_source

_LEAST_SHARE = 0.01  # Of the whole time, that a kernel must be able to save.
_MOST_OF_THE_GAIN = 0.6  # If one statement holds this much of a method's gain, the statement is the hot spot.
_MOST_HOT_SPOTS = 10


class _LeastWork(NamedTuple):
    """The FLOPs of all a region's calls, and the bytes that they must move however they are fused."""

    flops: float
    nbytes: float


class TimeAttribution:
    """A program's times beside the probes' calls that its operations lie in."""

    def __init__(self, breakdown: TimeBreakdown, probe_calls: Sequence[ProbeCall], ceilings: Ceilings) -> None:
        self._breakdown = breakdown
        self._probe_calls = probe_calls
        self._ceilings = ceilings
        self._total_seconds = breakdown.total_seconds
        self._seconds_in: dict[ProbedRegion, float] = collections.defaultdict(float)
        for operation in breakdown.operations:
            for region in dict.fromkeys(probe_calls[number].region for number in operation.probe_calls):
                self._seconds_in[region] += breakdown.seconds.get(operation.name, 0)

    def fusions(self) -> list[FusionCost]:
        """Every operation with its innermost line, the slowest first."""
        fusions = []
        for operation in self._breakdown.operations:
            region, module = self._probe_calls[operation.probe_calls[-1]] if operation.probe_calls else (None, None)
            seconds = self._breakdown.seconds.get(operation.name, 0)
            cost = self._cost(operation.flops, operation.nbytes, seconds, region)
            fusions.append(FusionCost(**dict(cost), name=operation.name, module=module))
        return sorted(fusions, key=lambda fusion: -fusion.time_ms)

    def hot_spots(self, weights: Mapping[int, Any]) -> list[HotSpot]:
        """The regions on which a kernel could save the most. None overlaps another, or holds a user's module.

        `weights` has each of the model's weights by the id of the tracer that stood for it.
        """
        work = {region: _least_work(region) for region in self._seconds_in if _can_be_replaced(region)}
        gains = {region: self._seconds_in[region] - self._ceilings.seconds(*work[region]) for region in work}
        chosen: list[ProbedRegion] = []
        spots = []
        names = Names(["dispatch"])  # A patch's package has a module of that name.
        for region in sorted(gains, key=lambda region: -gains[region]):
            is_worth_it = gains[region] >= _LEAST_SHARE * self._total_seconds
            if not is_worth_it or _gains_mostly_inside(region, gains) or _overlaps_any(region, chosen):
                continue
            try:
                source = workload_source(region, [weights.get(id(array)) for array in region.traced.consts])
            except CannotDraft:
                continue
            chosen.append(region)
            kind = kind_of(region.traced)
            spots.append(
                HotSpot(
                    **dict(self._cost(*work[region], self._seconds_in[region], region)),
                    name=names.fresh(kind),
                    kind=kind,
                    modules=region.modules,
                    calls=region.calls,
                    speedup_at_most=self._total_seconds / max(self._total_seconds - gains[region], 1e-12),
                    site=region.site,
                    fingerprint=region.fingerprint,
                    shapes=sorted(region.shapes),
                    source=source,
                )
            )
        return spots[:_MOST_HOT_SPOTS]

    def _cost(self, flops: float, nbytes: float, seconds: float, region: ProbedRegion | None) -> Cost:
        return Cost(
            flops=flops,
            bytes=nbytes,
            bound="compute" if self._ceilings.is_compute_bound(flops, nbytes) else "memory",
            time_ms=1e3 * seconds,
            share=seconds / self._total_seconds,
            file=region.site.file if region else None,
            line=region.site.line if region else None,
        )


def _can_be_replaced(region: ProbedRegion) -> bool:
    """Whether it can be a workload. Integer inputs may be indices, for which no valid values can be drawn."""
    holds_a_module = any(inner.site.is_method for inner in region.inner)
    if region.traced is None or holds_a_module or not region.traced.consts:
        return False
    arrays = [*region.traced.jaxpr.constvars, *region.traced.jaxpr.outvars]
    return all(jnp.issubdtype(array.aval.dtype, jnp.floating) for array in arrays)


def _least_work(region: ProbedRegion) -> _LeastWork:
    jaxpr = region.traced.jaxpr
    flops = summarise(ClosedJaxpr(region.jaxpr_of_its_inputs, [])).flops
    nbytes = sum(map(byte_count, (*jaxpr.constvars, *jaxpr.outvars)))
    return _LeastWork(region.calls * flops, region.calls * nbytes)


def _gains_mostly_inside(region: ProbedRegion, gains: Mapping[ProbedRegion, float]) -> bool:
    """Whether one smaller region within it has most of its gain, and so makes the simpler kernel."""
    return any(gains.get(inner, 0) >= _MOST_OF_THE_GAIN * gains[region] for inner in region.inner - {region})


def _overlaps_any(region: ProbedRegion, others: Sequence[ProbedRegion]) -> bool:
    return any(region in other.inner or other in region.inner or other.site == region.site for other in others)
