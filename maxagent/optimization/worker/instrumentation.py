"""Putting probes into a model's source.

`y = f(x)` becomes `y = probes.value(7, lambda: f(x))`, and a `__call__` gets the decorator `probes.method(8)`. The
number stands for the site.
"""

import ast
from typing import Literal

from maxagent.optimization.protocol.names import KERNELS_PACKAGE
from maxagent.optimization.protocol.profiles import SourceSite

BUILTIN_NAME = "_maxagent_probes"  # By this name the instrumented code finds the `Probes`.
_ILLEGAL_IN_A_LAMBDA = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, ast.Starred)
_READ_THEIR_FRAME = ("super", "locals")


class ProbeInserter(ast.NodeTransformer):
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
        function = ast.Attribute(ast.Name(BUILTIN_NAME, ast.Load()), kind, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(number), *arguments], []), node)


def _can_move_into_a_lambda(value: ast.expr) -> bool:
    """Whether `lambda: VALUE`, as a patch would write it, means the same. A tuple may lack its brackets."""
    if isinstance(value, ast.Tuple):
        return False
    for node in ast.walk(value):
        if isinstance(node, _ILLEGAL_IN_A_LAMBDA) or (isinstance(node, ast.Name) and node.id in _READ_THEIR_FRAME):
            return False
    return True
