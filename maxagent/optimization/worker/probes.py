"""Instrumenting a model, so that its trace says which statement and module each operation is from.

`y = f(x)` becomes `y = probes.value(7, lambda: f(x))`, and a `__call__` gets the decorator `probes.method(8)`. The
number stands for the site. Each such call opens a named scope, which XLA keeps in its operations' metadata.
"""

import ast
import builtins
import collections
import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from maxagent.migration import EXAMPLES_FILE
from maxagent.migration.worker.public import is_support_file
from maxagent.optimization.emitted.matching import Trace, describe
from maxagent.optimization.protocol.names import KERNELS_PACKAGE
from maxagent.optimization.protocol.profiles import SourceSite
from maxagent.optimization.worker.side_effects import forbidding_side_effects

_SCOPE_PREFIX = "maxagent_call"
_BUILTIN_NAME = "_maxagent_probes"  # By this name the instrumented code finds the `Probes`.
_ILLEGAL_IN_A_LAMBDA = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, ast.Starred)
_READ_THEIR_FRAME = ("super", "locals")


@dataclass(eq=False)
class ProbedRegion:
    """Those calls of one site that trace alike. `traced` is their jaxpr, or None if they cannot be traced alone.

    `modules` are the paths of the modules in which they were made, and `inner` the regions that ran inside them.
    `first_call` has the site's number, and how many calls of that site came before the first of these.
    """

    site: SourceSite
    traced: Any
    first_call: tuple[int, int]
    calls: int = 0
    modules: list[str] = field(default_factory=list)
    inner: set["ProbedRegion"] = field(default_factory=set)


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


class _FoundAll(BaseException):
    """Ends a trace of the model early. The model's own `except Exception` lets it through."""


class Probes:
    """Instruments a model's files, and records what they report. A scope's number is an index into `calls`."""

    def __init__(self) -> None:
        self.calls: list[ProbeCall] = []
        self._sites: list[SourceSite] = []
        self._regions: dict[tuple[int, Trace | None], ProbedRegion] = {}  # By site and trace.
        self._open_calls: list[ProbeCall] = []
        self._name_of: Callable[[Any], str | None] = lambda module: None
        self._call_counts: collections.Counter[int] = collections.Counter()  # By site.
        self._on_call: Callable[[tuple[int, int], Callable[[], Any], str | None], Any] | None = None
        setattr(builtins, _BUILTIN_NAME, self)

    def instrument(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        """Put probes into a file of the user's, as a `ProjectImporter` loads it."""
        is_ours = path == EXAMPLES_FILE or is_support_file(path) or path.startswith(f"{KERNELS_PACKAGE}/")
        return tree if is_ours else ast.fix_missing_locations(_ProbeInserter(path, self._sites).visit(tree))

    def recording(self, name_of: Callable[[Any], str | None]) -> contextlib.AbstractContextManager[None]:
        """A context in which the model's calls are recorded. `name_of` gives a module's path in the model."""
        self._name_of = name_of
        return self._calling(self._record)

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
            for place, array in enumerate(traced.consts):
                if not jnp.issubdtype(array.dtype, jnp.floating):
                    jax.debug.callback(functools.partial(found.setdefault, (region, place)), array)

        def run(*arrays: Any) -> None:
            forward(*arrays)

        with self._visiting(regions, keep):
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
        region = self._regions.setdefault(key, ProbedRegion(self._sites[site], traced, site_call))
        region.calls += 1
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
            with forbidding_side_effects(compute):
                traced = jax.make_jaxpr(compute)()
            return traced
        return None


class _ProbeInserter(ast.NodeTransformer):
    """Puts the calls of the probes into one file, and appends their places to `sites`."""

    def __init__(self, path: str, sites: list[SourceSite]) -> None:
        self._path = path
        self._sites = sites
        self._enclosing: list[ast.FunctionDef | ast.ClassDef] = []

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self._enclosing.append(node)
        self.generic_visit(node)
        self._enclosing.pop()
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._enclosing.append(node)
        self.generic_visit(node)
        if node.name == "__call__":
            # The probe goes around a patch's wrapper, so that its kernel is charged to this method.
            names = map(ast.unparse, node.decorator_list)
            users_decorators = sum(not name.startswith(f"{KERNELS_PACKAGE}.") for name in names)
            node.decorator_list.insert(users_decorators, self._probe("method", node))
        self._enclosing.pop()
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self._probed(node.value)
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if node.value:
            node.value = self._probed(node.value)
        return node

    def _probed(self, value: ast.expr) -> ast.expr:
        owner = self._enclosing[-1] if self._enclosing else None
        may_run_in_a_forward_pass = isinstance(owner, ast.FunctionDef) and owner.name != "__init__"
        computes = any(isinstance(node, ast.Call | ast.BinOp) for node in ast.walk(value))
        if not (may_run_in_a_forward_pass and computes and _can_move_into_a_lambda(value)):
            return value
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        return self._probe("value", value, ast.Lambda(no_parameters, value))

    def _probe(self, kind: Literal["method", "value"], node: ast.stmt | ast.expr, *arguments: ast.expr) -> ast.Call:
        """Note `node` as a new site, and return the call of that method of `Probes` for it."""
        number = len(self._sites)
        span = node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0
        owner = self._enclosing[0].name
        self._sites.append(SourceSite(file=self._path, span=span, is_method=kind == "method", owner=owner))
        function = ast.Attribute(ast.Name(_BUILTIN_NAME, ast.Load()), kind, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(number), *arguments], []), node)


def _can_move_into_a_lambda(value: ast.expr) -> bool:
    """Whether `lambda: VALUE`, as a patch would write it, means the same. A tuple may lack its brackets."""
    if isinstance(value, ast.Tuple):
        return False
    for node in ast.walk(value):
        if isinstance(node, _ILLEGAL_IN_A_LAMBDA) or (isinstance(node, ast.Name) and node.id in _READ_THEIR_FRAME):
            return False
    return True
