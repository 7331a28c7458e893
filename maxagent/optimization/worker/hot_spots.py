"""Charging a program's time to a model's lines, and choosing the regions that are most worth a kernel."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from maxagent.judge.worker.public import all_equations, byte_count, summarise
from maxagent.kernels.hardware import Ceilings
from maxagent.kernels.worker.drafter import CannotDraft, Names, write_function_body
from maxagent.optimization.protocol.names import EMITTED_MODULES
from maxagent.optimization.protocol.profiles import Cost, Coverage, FusionCost, HotSpot
from maxagent.optimization.protocol.replies import TimeBreakdown
from maxagent.optimization.worker.coverage import as_function, results_worth_a_kernel
from maxagent.optimization.worker.probes import ProbeCall, ProbedRegion
from maxagent.optimization.worker.workloads import kind_of

_LEAST_SHARE = 0.01  # Of the whole time, that a kernel must be able to save.
_MOST_OF_THE_GAIN = 0.6  # If one statement holds this much of a method's gain, the statement is the hot spot.
_MOST_HOT_SPOTS = 10
_AROUND_A_PRODUCT = frozenset("add broadcast_in_dim convert_element_type jit reshape split squeeze transpose".split())
_PASSES_IN_TRAINING = 3  # The backward pass does about twice the work of the forward one.


class _LeastWork(NamedTuple):
    """The FLOPs of all a region's calls, and the bytes that they must move however they are fused."""

    flops: float
    nbytes: float


class TimeAttribution:
    """A program's times beside the probes' calls that its operations lie in."""

    def __init__(
        self, breakdown: TimeBreakdown, probe_calls: Sequence[ProbeCall], ceilings: Ceilings, *, train: bool
    ) -> None:
        self._breakdown = breakdown
        self._probe_calls = probe_calls
        self._ceilings = ceilings
        self._total_seconds = breakdown.total_seconds
        self._seconds_in: dict[ProbedRegion, float] = collections.defaultdict(float)
        for operation in breakdown.operations:
            for region in dict.fromkeys(probe_calls[number].region for number in operation.probe_calls):
                self._seconds_in[region] += breakdown.seconds.get(operation.name, 0)
        passes = _PASSES_IN_TRAINING if train else 1
        replaceable = [region for region in self._seconds_in if _can_be_replaced(region)]
        if train:
            replaceable = [region for region in replaceable if not _has_its_own_backward_pass(region)]
        self._work = {region: _least_work(region, passes) for region in replaceable}
        self._gains = {
            region: self._seconds_in[region] - ceilings.seconds(*work) for region, work in self._work.items()
        }
        self._names = Names(EMITTED_MODULES)

    def fusions(self) -> list[FusionCost]:
        """Every operation with its innermost line, the slowest first."""
        fusions = []
        for operation in self._breakdown.operations:
            region, module = self._probe_calls[operation.probe_calls[-1]] if operation.probe_calls else (None, None)
            seconds = self._breakdown.seconds.get(operation.name, 0)
            cost = self._cost(operation.flops, operation.nbytes, seconds, region)
            fusions.append(FusionCost(**dict(cost), name=operation.name, module=module))
        return sorted(fusions, key=lambda fusion: -fusion.time_ms)

    def worthwhile(self) -> list[ProbedRegion]:
        """The regions on which a kernel could save the most. None overlaps another, or holds a user's layer."""
        chosen: list[ProbedRegion] = []
        for region in sorted(self._gains, key=lambda region: -self._gains[region]):
            is_worth_it = self._gains[region] >= _LEAST_SHARE * self._total_seconds
            if is_worth_it and not _has_a_better_part(region, self._gains) and not _overlaps_any(region, chosen):
                chosen += [region] if _can_be_written(region) else []
        return sorted(chosen, key=_is_a_lone_product)[:_MOST_HOT_SPOTS]

    def hot_spot(self, region: ProbedRegion, source: str, coverage: Coverage) -> HotSpot:
        kind = kind_of(region.traced)
        return HotSpot(
            **dict(self._cost(*self._work[region], self._seconds_in[region], region)),
            name=self._names.fresh(kind),
            kind=kind,
            modules=region.modules,
            calls=region.calls,
            speedup_at_most=self._total_seconds / max(self._total_seconds - self._gains[region], 1e-12),
            site=region.site,
            coverage=coverage,
            source=source,
        )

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
    """Whether it can be a workload. No kernel speeds up a mere lookup, as an embedding's is."""
    holds_a_module = any(inner.site.is_method and _has_weights(inner) for inner in region.inner)
    if region.traced is None or holds_a_module or not region.traced.jaxpr.outvars:
        return False
    inputs = [variable.aval.dtype for variable in region.traced.jaxpr.constvars]
    results = [variable.aval.dtype for variable in region.traced.jaxpr.outvars]
    if not any(map(_is_float, inputs)) or not all(map(_is_float, results)):
        return False
    others = [dtype for dtype in inputs if not _is_float(dtype)]
    are_integers = all(jnp.issubdtype(dtype, bool) or jnp.issubdtype(dtype, jnp.integer) for dtype in others)
    return not others or (are_integers and kind_of(region.traced) != "elementwise")


def _has_its_own_backward_pass(region: ProbedRegion) -> bool:
    """No trace shows one, and no check would find one that only clips large gradients."""
    return any(equation.primitive.name == "custom_vjp_call" for equation in all_equations(region.traced.jaxpr))


def _is_a_lone_product(region: ProbedRegion) -> bool:
    """Whether it is a linear layer and no more. However far that is from the roofline, a kernel seldom beats XLA's."""
    names = [equation.primitive.name for equation in all_equations(region.traced.jaxpr)]
    return [name for name in names if name not in _AROUND_A_PRODUCT] == ["dot_general"]


def _has_weights(region: ProbedRegion) -> bool:
    return any(weight is not None for weight in region.weights)


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _kernels_part(region: ProbedRegion) -> Any:
    return as_function(region.traced, results_worth_a_kernel(region.traced))


def _can_be_written(region: ProbedRegion) -> bool:
    jaxpr = _kernels_part(region)
    try:
        write_function_body([jaxpr], ["x"] * len(jaxpr.invars), {}, Names())
    except CannotDraft:
        return False
    return True


def _least_work(region: ProbedRegion, passes: int) -> _LeastWork:
    jaxpr = _kernels_part(region)
    flops = summarise(ClosedJaxpr(jaxpr, [])).flops
    nbytes = sum(map(byte_count, (*jaxpr.invars, *jaxpr.outvars)))
    return _LeastWork(passes * region.calls * flops, passes * region.calls * nbytes)


def _has_a_better_part(region: ProbedRegion, gains: Mapping[ProbedRegion, float]) -> bool:
    """Whether one smaller region within it has most of its gain, and so makes the simpler kernel.

    Attention is taken whole, because only then can its scores stay out of memory, and without what surrounds it.
    """
    parts = [inner for inner in region.inner - {region} if inner in gains]
    if kind_of(region.traced) == "attention":
        return any(kind_of(part.traced) == "attention" for part in parts)
    return any(gains[part] >= _MOST_OF_THE_GAIN * gains[region] for part in parts)


def _overlaps_any(region: ProbedRegion, others: Sequence[ProbedRegion]) -> bool:
    return any(region in other.inner or other in region.inner or other.site == region.site for other in others)
