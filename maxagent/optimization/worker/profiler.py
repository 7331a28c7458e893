"""The confined children that trace a subject and find its hot spots."""

import collections
import contextlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from maxagent.judge.protocol.result import Basis
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.entries.on_device import measure_ceilings
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.kernels.hardware import Ceilings, TpuChip
from maxagent.kernels.worker.drafter import CannotDraft, Names
from maxagent.optimization.profiling import STABLEHLO_FILE
from maxagent.optimization.records import Fusion, HotSpot
from maxagent.optimization.worker import breakdown, loading, operations, programs
from maxagent.optimization.worker.failures import explains_failure
from maxagent.optimization.worker.probes import Probes, Region
from maxagent.optimization.worker.workloads import kind_of, workload_source
from maxagent.sandbox.child import announce

_LEAST_SHARE = 0.01  # Of the whole time, that a kernel must be able to save.
_MOST_OF_THE_GAIN = 0.6  # If one statement holds this much of a method's, it is the hot spot.
_MOST_HOT_SPOTS = 10


@explains_failure
def profile(
    subject: dict[str, Any],
    platform: dict[str, Any],
    is_present: bool,
    basis: Basis,
    default_dtype: str,
    writes_stablehlo: bool,
) -> dict[str, Any]:
    """On the CPU, or for a TPU that is absent."""
    probed, chip = _Probed(subject, default_dtype), Platform(**platform).chip
    function, arrays, dtype = probed.function, probed.loaded.arrays, probed.dtype
    if is_present or not isinstance(chip, TpuChip):
        found = breakdown.measured(function, arrays)
    else:
        found = breakdown.estimated(function, arrays, chip, basis, dtype)
    if writes_stablehlo:
        Path(STABLEHLO_FILE).write_text(found.lowered.as_text())
    return probed.report(found, chip.ceilings(dtype) if chip else measure_ceilings(dtype))


@explains_failure
def export(subject: dict[str, Any], platform: dict[str, Any], default_dtype: str) -> dict[str, Any]:
    """Write the program and its inputs for `on_device.profile`."""
    probed = _Probed(subject, default_dtype)
    announce("tracing")
    programs.write("forward", programs.trace(probed.function, probed.loaded.arrays, Platform(**platform)))
    programs.write_inputs(probed.loaded.arrays)
    return {"dtype": probed.dtype}


@explains_failure
def attribute(
    subject: dict[str, Any], platform: dict[str, Any], default_dtype: str, measurement: dict[str, Any]
) -> dict[str, Any]:
    """Charge a device's times to the subject's lines. Tracing it again numbers the probes' calls as `export` did."""
    probed, target = _Probed(subject, default_dtype), Platform(**platform)
    programs.trace(probed.function, probed.loaded.arrays, target)
    fields = measurement["breakdown"]
    found = breakdown.Breakdown(
        **fields | {"operations": [operations.Operation(**one) for one in fields["operations"]]}
    )
    return probed.report(
        found, target.chip.ceilings(probed.dtype) if target.chip else Ceilings(**measurement["ceilings"])
    )


class _Probed:
    """A subject whose `function` tells the probes of each statement that it traces."""

    def __init__(self, subject: dict[str, Any], default_dtype: str) -> None:
        self._probes, self._weights = Probes(), dict[int, Any]()
        if subject["root"]:
            self.loaded = loading.load_model(subject, Path(subject["root"]), self._probes.instrument)
        else:
            self.loaded = loading.load_workload(subject["workload"], default_dtype, self._probes.instrument)
        self.dtype = self.loaded.dtype

    def function(self, *arrays: Any) -> list[Any]:
        loaded = self.loaded
        self._weights.update(zip(map(id, arrays[: loaded.weights]), loaded.arrays, strict=False))
        self._probes.start(lambda module: loaded.names.get(id(module)))
        return loaded.function(*arrays)

    def report(self, found: breakdown.Breakdown, ceilings: Ceilings) -> dict[str, Any]:
        report = _Report(self._probes, found, ceilings)
        return {
            "time_ms": 1e3 * report.total,
            "peak_memory_bytes": found.peak_bytes,
            "fusions": [fusion.model_dump() for fusion in report.fusions()],
            "hot_spots": [spot.model_dump() for spot in report.hot_spots(self._weights)],
            "notes": found.notes,
        }


class _Report:
    def __init__(self, probes: Probes, found: breakdown.Breakdown, ceilings: Ceilings) -> None:
        self._probes, self._operations, self._seconds = probes, found.operations, found.seconds
        self._ceilings, self.total = ceilings, found.total_seconds
        self._spent: dict[Region, float] = collections.defaultdict(float)
        for one in found.operations:
            for region in {probes.calls[number][0] for number in one.calls}:
                self._spent[region] += found.seconds.get(one.name, 0)

    def _cost(self, flops: float, nbytes: float, seconds: float, region: Region | None) -> dict[str, Any]:
        return {
            "flops": flops,
            "bytes": nbytes,
            "bound": "compute" if self._ceilings.is_compute_bound(flops, nbytes) else "memory",
            "time_ms": 1e3 * seconds,
            "share": seconds / self.total,
            "file": region and region.site.file,
            "line": region and region.site.line,
        }

    def fusions(self) -> list[Fusion]:
        fusions = []
        for one in self._operations:
            region, module = self._probes.calls[one.calls[-1]] if one.calls else (None, None)
            cost = self._cost(one.flops, one.nbytes, self._seconds.get(one.name, 0), region)
            fusions.append(Fusion(name=one.name, module=module, **cost))
        return sorted(fusions, key=lambda one: -one.time_ms)

    def hot_spots(self, weights: dict[int, Any]) -> list[HotSpot]:
        """Those that a kernel could save the most on. None lies inside another, or holds a user's module."""
        work = {region: _work(region) for region in self._spent if _can_be_replaced(region)}
        gains = {region: self._spent[region] - self._ceilings.seconds(*work[region]) for region in work}
        chosen: list[Region] = []
        spots, names = [], Names(["dispatch"])
        for region in sorted(gains, key=lambda one: -gains[one]):
            is_diluted = any(
                gains.get(inner, 0) >= _MOST_OF_THE_GAIN * gains[region] for inner in region.inner - {region}
            )
            overlaps = any(
                region in other.inner or other in region.inner or other.site == region.site for other in chosen
            )
            if gains[region] < _LEAST_SHARE * self.total or is_diluted or overlaps:
                continue
            with contextlib.suppress(CannotDraft):
                source = workload_source(region, [weights.get(id(one)) for one in region.traced.consts])
                chosen.append(region)
                spots.append(
                    HotSpot(
                        **self._cost(*work[region], self._spent[region], region),
                        name=names.fresh(kind := kind_of(region.traced)),
                        kind=kind,
                        modules=region.modules,
                        calls=region.calls,
                        speedup_at_most=self.total / max(self.total - gains[region], 1e-12),
                        site=region.site,
                        fingerprint=region.fingerprint,
                        shapes=sorted(region.shapes),
                        source=source,
                    )
                )
        return spots[:_MOST_HOT_SPOTS]


def _can_be_replaced(region: Region) -> bool:
    """Integer inputs may be indices, for which no valid values can be drawn."""
    if region.traced is None or any(inner.site.is_method for inner in region.inner):
        return False
    arrays = [*region.traced.jaxpr.constvars, *region.traced.jaxpr.outvars]
    return bool(region.traced.consts) and all(jnp.issubdtype(one.aval.dtype, jnp.floating) for one in arrays)


def _work(region: Region) -> tuple[float, float]:
    """The FLOPs and the least bytes of all its calls."""
    jaxpr = region.traced.jaxpr
    opened = type(region.traced)(jaxpr.replace(constvars=[], invars=list(jaxpr.constvars)), [])
    moved = sum(map(jaxprs.byte_count, (*jaxpr.constvars, *jaxpr.outvars)))
    return region.calls * summarise(opened).flops, region.calls * moved
