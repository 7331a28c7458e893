"""Recording which statement and module each operation of a model's trace is from.

Each call of a probe opens a named scope, which XLA keeps in its operations' metadata.
"""

import ast
import builtins
import collections
import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from maxagent.migration import EXAMPLES_FILE
from maxagent.migration.worker.public import is_support_file
from maxagent.optimization.emitted.matching import Trace, describe
from maxagent.optimization.protocol.names import KERNELS_PACKAGE
from maxagent.optimization.protocol.profiles import SourceSite
from maxagent.optimization.worker.instrumentation import BUILTIN_NAME, ProbeInserter
from maxagent.optimization.worker.side_effects import forbidding_side_effects

_SCOPE_PREFIX = "maxagent_call"
# It is part of the key of JAX's caches, or the model's own trace would reuse a jitted function's that has no scopes.
_WITHOUT_PROBES = jax.make_user_context(False)


@dataclass(eq=False)
class ProbedRegion:
    """Those calls of one site that trace alike. `traced` is their jaxpr, or None if they cannot be traced alone.

    `modules` are the paths of the modules in which they were made, and `inner` the regions that ran inside them.
    `first_call` has the site's number, and how many calls of that site were traced before the first that runs.
    `weights` has, for each input, the model's array if that input is a weight, and else None.
    """

    site: SourceSite
    traced: Any
    first_call: tuple[int, int]
    weights: list[Any]
    calls: int = 0
    modules: list[str] = field(default_factory=list)
    inner: set["ProbedRegion"] = field(default_factory=set)

    @property
    def places_of_integers(self) -> list[int]:
        """Those of its inputs that are not floats."""
        return [
            place for place, array in enumerate(self.traced.consts) if not jnp.issubdtype(array.dtype, jnp.floating)
        ]


class ProbeCall(NamedTuple):
    """One run of a region, and the path of the module in which it was."""

    region: ProbedRegion
    module: str | None


def probe_calls_around(origins: Iterable[str]) -> list[int]:
    """The numbers of the probes' calls that an operation lies in, outermost first.

    `origins` has the metadata of each part of a fusion, which may span lines. The first part with any scope decides.
    """
    for origin in origins:
        if numbers := re.findall(rf"{_SCOPE_PREFIX}(\d+)", origin):
            return list(dict.fromkeys(map(int, numbers)))
    return []


def _runs_of_scopes(jaxpr: Any) -> collections.Counter[int]:
    runs: collections.Counter[int] = collections.Counter()
    for equation in jaxpr.eqns:
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(equation.params):
            runs.update({number: turns * count for number, count in _runs_of_scopes(inner).items()})
    for equation in jaxpr.eqns:
        for number in probe_calls_around([str(equation.source_info.name_stack)]):
            runs[number] = 1
    return runs


class _FoundAll(BaseException):
    """Ends a trace of the model early. The model's own `except Exception` lets it through."""


class Probes:
    """Instruments a model's files, and records what they report. A scope's number is an index into `calls`."""

    def __init__(self) -> None:
        self.calls: list[ProbeCall] = []
        self._sites: list[SourceSite] = []
        self._regions: dict[tuple[int, Trace | None], ProbedRegion] = {}  # By site and trace.
        self._region_by_call: dict[tuple[int, int], ProbedRegion] = {}
        self._open_calls: list[ProbeCall] = []
        self._name_of: Callable[[Any], str | None] = lambda module: None
        self._weights: Mapping[int, Any] = {}
        self._call_counts: collections.Counter[int] = collections.Counter()  # By site.
        self._on_call: Callable[[tuple[int, int], Callable[[], Any], str | None], Any] | None = None
        setattr(builtins, BUILTIN_NAME, self)

    def instrument(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        """Put probes into a file of the user's, as a `ProjectImporter` loads it."""
        is_ours = path == EXAMPLES_FILE or is_support_file(path) or path.startswith(f"{KERNELS_PACKAGE}/")
        return tree if is_ours else ast.fix_missing_locations(ProbeInserter(path, self._sites).visit(tree))

    def recording(
        self, name_of: Callable[[Any], str | None], weights: Mapping[int, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """A context in which the model's calls are recorded.

        `name_of` gives a module's path in the model, and `weights` has each weight by the id of its tracer.
        """
        self._name_of, self._weights = name_of, weights
        return self._calling(self._record)

    def count_calls(self, forward: Callable[..., Any], arrays: Sequence[Any]) -> None:
        """Set each region's `calls`. Code in a loop or a jitted function runs more often than it is traced, or less."""
        calls: list[tuple[int, int]] = []

        def in_a_scope(call: tuple[int, int], compute: Callable[[], Any], module: str | None) -> Any:
            calls.append(call)
            with jax.named_scope(f"{_SCOPE_PREFIX}{len(calls) - 1}"):
                return compute()

        with self._calling(in_a_scope):
            traced = jax.make_jaxpr(forward)(*arrays)
        for number, runs in sorted(_runs_of_scopes(traced.jaxpr).items(), reverse=True):
            if region := self._region_by_call.get(calls[number]):
                region.calls += runs
                region.first_call = calls[number]

    def retrace(
        self, forward: Callable[..., Any], arrays: Sequence[Any], regions: Collection[ProbedRegion]
    ) -> dict[ProbedRegion, Any]:
        """The jaxprs of the regions' first calls when the model gets other `arrays`."""
        found = {}

        def keep(region: ProbedRegion, traced: Any) -> None:
            found[region] = traced
            if len(found) == len(regions):
                raise _FoundAll

        with contextlib.suppress(_FoundAll), self._visiting(regions, keep):
            jax.eval_shape(lambda *arrays: forward(*arrays), *arrays)
        return {region: traced for region, traced in found.items() if traced is not None}

    def integers_and_masks(
        self, forward: Callable[..., Any], arrays: Sequence[Any], regions: Collection[ProbedRegion]
    ) -> dict[tuple[ProbedRegion, int], Any]:
        """Run the model as far as needed, and return the regions' inputs that are not floats, each by its place."""
        found: dict[tuple[ProbedRegion, int], Any] = {}

        def keep(region: ProbedRegion, traced: Any) -> None:
            for place in region.places_of_integers:
                jax.debug.callback(functools.partial(found.setdefault, (region, place)), traced.consts[place])

        def run(*arrays: Any) -> None:
            forward(*arrays)

        if with_integers := [region for region in regions if region.places_of_integers]:
            with self._visiting(with_integers, keep):
                jax.jit(run)(*arrays)
        jax.effects_barrier()
        return found

    def method(self, site: int) -> Callable[..., Any]:
        """The decorator that instrumented code has on a `__call__`."""

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def call(module: Any, *args: Any, **kwargs: Any) -> Any:
                return self.value(site, lambda: function(module, *args, **kwargs), self._name_of(module))

            return call

        return decorate

    def value(self, site: int, compute: Callable[[], Any], module: str | None = None) -> Any:
        """What instrumented code calls for a statement's value."""
        if self._on_call is None:
            return compute()
        self._call_counts[site] += 1
        return self._on_call((site, self._call_counts[site] - 1), compute, module)

    @contextlib.contextmanager
    def _calling(self, on_call: Any) -> Iterator[None]:
        jax.clear_caches()  # Or a jitted function inside the model would not run its probes again.
        self._call_counts.clear()
        with mock.patch.object(self, "_on_call", on_call):
            yield

    def _visiting(
        self, regions: Collection[ProbedRegion], visit: Callable[[ProbedRegion, Any], None]
    ) -> contextlib.AbstractContextManager[None]:
        """A context in which `visit` gets each region with the jaxpr of its first call."""
        by_call = {region.first_call: region for region in regions}

        def on_call(call: tuple[int, int], compute: Callable[[], Any], module: str | None) -> Any:
            if call in by_call:
                visit(by_call[call], self._trace_alone(compute))
            return compute()

        return self._calling(on_call)

    def _record(self, site_call: tuple[int, int], compute: Callable[[], Any], module: str | None) -> Any:
        """Record a call, and compute it in a scope."""
        if not module and self._open_calls:
            module = self._open_calls[-1].module
        site, traced = site_call[0], self._trace_alone(compute)
        key = site, describe(traced) if traced else None
        weights = [self._weights.get(id(array)) for array in traced.consts] if traced else []
        region = self._regions.setdefault(key, ProbedRegion(self._sites[site], traced, site_call, weights))
        self._region_by_call[site_call] = region
        if module and module not in region.modules:
            region.modules.append(module)
        for outer in self._open_calls:
            outer.region.inner.add(region)

        number, call = len(self.calls), ProbeCall(region, module)
        self.calls.append(call)
        self._open_calls.append(call)
        try:
            with jax.named_scope(f"{_SCOPE_PREFIX}{number}"):
                return compute()
        finally:
            self._open_calls.pop()

    def _trace_alone(self, compute: Callable[[], Any]) -> Any:
        """Trace the code by itself, with the probes inside it switched off. None if that cannot be done."""
        with contextlib.suppress(Exception), mock.patch.object(self, "_on_call", None):
            with forbidding_side_effects(compute), _WITHOUT_PROBES(True):
                traced = jax.make_jaxpr(compute)()
            return traced
        return None
