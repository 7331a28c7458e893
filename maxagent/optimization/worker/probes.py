"""Instrumenting a model, so that its trace says which statement and module each operation is from."""

import ast
import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax

from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.support_library import SUPPORT_MODULE, is_support_file
from maxagent.optimization.emitted.dispatch import Shapes, fingerprint, shapes_in
from maxagent.optimization.patching import PACKAGE
from maxagent.optimization.records import Site

SCOPE = "maxagent_call"
_HANDLE = "_maxagent_probes"
_CANNOT_MOVE = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, ast.Starred)


@dataclass(eq=False)
class Region:
    """A site's calls that trace alike. `traced` is None if it cannot be traced by itself."""

    site: Site
    traced: Any
    fingerprint: str
    calls: int = 0
    shapes: set[Shapes] = field(default_factory=set)
    modules: list[str] = field(default_factory=list)
    inner: set["Region"] = field(default_factory=set)


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Code that fills a cache or records outputs can be neither traced twice nor replaced, so here it raises."""
    with contextlib.ExitStack() as patches:
        for name, method in (("Cache", "_layer"), ("OutputRecorder", "part_of")):
            if cls := getattr(sys.modules.get(SUPPORT_MODULE), name, None):
                patches.enter_context(mock.patch.object(cls, method, side_effect=RuntimeError, create=True))
        yield


class Probes(ast.NodeTransformer):
    """`calls` has a region and a module for the number in each scope's name."""

    def __init__(self) -> None:
        self.regions: dict[tuple[int, str], Region] = {}
        self.calls: list[tuple[Region, str | None]] = []
        self.name_of: Callable[[Any], str | None] = lambda module: None
        self._sites: list[Site] = []
        self._open: list[tuple[Region, str | None]] = []
        self._is_started = self._is_peeking = False
        self._path, self._owners = "", list[Any]()
        setattr(builtins, _HANDLE, self)

    def instrument(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        self._path = path
        is_ours = path == EXAMPLES_FILE or is_support_file(path) or path.startswith(f"{PACKAGE}/")
        return tree if is_ours else ast.fix_missing_locations(self.visit(tree))

    def visit(self, node: ast.AST) -> Any:
        is_owner = isinstance(node, ast.FunctionDef | ast.ClassDef)
        self._owners += [node] * is_owner
        self.generic_visit(node)
        if isinstance(node, ast.FunctionDef) and node.name == "__call__":
            # Around a patch's wrapper, so that its kernel is charged to this method.
            own = [
                decorator for decorator in node.decorator_list if not ast.unparse(decorator).startswith(f"{PACKAGE}.")
            ]
            node.decorator_list.insert(len(own), self._call("method", node))
        elif isinstance(node, ast.Assign | ast.Return) and node.value and self._may_probe(node.value):
            node.value = self._call(
                "value", node.value, ast.Lambda(ast.arguments([], [], None, [], [], None, []), node.value)
            )
        del self._owners[len(self._owners) - is_owner :]
        return node

    def _may_probe(self, value: ast.expr) -> bool:
        parts, owner = list(ast.walk(value)), next(reversed(self._owners), None)
        moves = not isinstance(value, ast.Tuple) and not any(
            isinstance(one, _CANNOT_MOVE) or getattr(one, "id", "") in ("super", "locals") for one in parts
        )
        return (
            isinstance(owner, ast.FunctionDef)
            and owner.name != "__init__"
            and moves
            and any(isinstance(one, ast.Call | ast.BinOp) for one in parts)
        )

    def _call(self, method: str, node: Any, *arguments: ast.expr) -> ast.Call:
        span = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
        self._sites.append(Site(file=self._path, span=span, is_method=method == "method", owner=self._owners[0].name))
        function = ast.Attribute(ast.Name(_HANDLE, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(len(self._sites) - 1), *arguments], []), node)

    def start(self, name_of: Callable[[Any], str | None]) -> None:
        """Until now the model was being built, and probes did nothing."""
        self.name_of, self._is_started = name_of, True

    # What follows is called by the instrumented code.

    def method(self, site: int) -> Callable[..., Any]:
        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def call(module: Any, *args: Any, **kwargs: Any) -> Any:
                return self.value(site, lambda: function(module, *args, **kwargs), self.name_of(module))

            return call

        return decorate

    def value(self, site: int, compute: Callable[[], Any], module: str | None = None) -> Any:
        if self._is_peeking or not self._is_started:
            return compute()
        traced, key, self._is_peeking = None, "", True
        with contextlib.suppress(Exception), _without_side_effects():
            key = fingerprint(traced := jax.make_jaxpr(compute)())
        self._is_peeking = False
        region = self.regions.setdefault((site, key), Region(self._sites[site], traced if key else None, key))
        module = module or (self._open[-1][1] if self._open else None)
        region.calls += 1
        region.shapes.add(shapes_in(compute))
        region.modules += [module] if module and module not in region.modules else []
        for outer, _ in self._open:
            outer.inner.add(region)
        self.calls.append((region, module))
        self._open.append(self.calls[-1])
        try:
            with jax.named_scope(f"{SCOPE}{len(self.calls) - 1}"):
                return compute()
        finally:
            self._open.pop()
