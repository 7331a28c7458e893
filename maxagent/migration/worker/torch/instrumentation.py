"""Rewriting a file's syntax tree, so that running it reports each expression and statement to the observer."""

import ast
import copy
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.observation import RECEIVER, Position

OBSERVER_NAME = "_maxagent_observer"  # The built-in name by which instrumented code reaches the observer.

_OBSERVED = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp)
_COUNTED_ON_ENTRY = (ast.Import, ast.ImportFrom, ast.If, ast.For, ast.While, ast.With, ast.Try, ast.Match)
_UNTOUCHED_FIELDS = {"annotation", "returns", "decorator_list", "pattern", "type_params"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class SiteTable:
    """What has been instrumented. A site is one expression, which instrumented code names by its index in `places`."""

    places: list[tuple[str, Position]] = field(default_factory=list)  # Each site's file, and its position there.
    operands: dict[int, dict[str, int]] = field(default_factory=dict)  # The sites of a call's or subscript's operands.
    statements: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # Each file's first lines.


def instrument(path: str, source: str, tree: ast.Module, sites: SiteTable) -> ast.Module:
    """Change `tree` in place, and add its expressions and statements to `sites`."""
    sites.statements.setdefault(path, set())
    return ast.fix_missing_locations(_Instrumenter(path, source, sites).visit(tree))


class _Instrumenter(ast.NodeTransformer):
    """Turns `x + y` into `observer.value(0, observer.value(1, x) + observer.value(2, y))`, and so on."""

    def __init__(self, path: str, source: str, sites: SiteTable) -> None:
        self._path, self._lines, self._sites = path, source.split("\n"), sites
        self._function_depth = 0
        self._site_of: dict[ast.AST, int] = {}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            return self._statement(node)
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if isinstance(node, _OBSERVED) and is_read:
            return self._expression(node)
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> Any:
        untouched = {name: getattr(node, name) for name in node._fields if name in _UNTOUCHED_FIELDS}
        for name in untouched:
            delattr(node, name)
        outer_depth = self._function_depth
        if isinstance(node, _FUNCTIONS):
            self._function_depth += 1
        super().generic_visit(node)
        self._function_depth = outer_depth
        vars(node).update(untouched)
        return node

    def _expression(self, node: ast.expr) -> ast.expr:
        # These are read first, since visiting the node wraps its children.
        first_argument = node.args[0] if isinstance(node, ast.Call) and node.args else None
        is_getattr = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "getattr"
        operands = _operands_of(node)
        site = self._new_site(node)
        self.generic_visit(node)
        if operands:
            observed = {name: operand for name, operand in operands.items() if operand in self._site_of}
            self._sites.operands[site] = {name: self._site_of[operand] for name, operand in observed.items()}

        site_number = ast.Constant(site)
        if is_getattr and isinstance(node, ast.Call):
            return _observer_call("attribute", node, site_number, *node.args)
        if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):  # Private names are mangled in place.
            return _observer_call("attribute", node, site_number, node.value, ast.Constant(node.attr))
        if isinstance(first_argument, ast.Name):
            version_before = _observer_call("version", node, ast.Name(first_argument.id, ast.Load()))
            return _observer_call("effect", node, site_number, version_before, node)
        return _observer_call("value", node, site_number, node)

    def _new_site(self, node: Any) -> int:
        start, end = self._column(node.lineno, node.col_offset), self._column(node.end_lineno, node.end_col_offset)
        self._site_of[node] = len(self._sites.places)
        self._sites.places.append((self._path, (node.lineno, start, node.end_lineno, end)))
        return self._site_of[node]

    def _column(self, line: int, byte_offset: int) -> int:
        """`ast` counts bytes, and the rewriter counts characters."""
        return len(self._lines[line - 1].encode()[:byte_offset].decode(errors="ignore"))

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        statements = [*self._reading_of_target(node), self.generic_visit(node)]
        if not self._is_counted(node):
            return statements
        self._sites.statements[self._path].add(node.lineno)
        probe = ast.Expr(_observer_call("ran", node, ast.Constant(self._path), ast.Constant(node.lineno)))
        if self._function_depth or isinstance(node, _COUNTED_ON_ENTRY):
            return [ast.copy_location(probe, node), *statements]
        # A top-level statement that fails is passed over, so it counts only once it has ended. The `if True` makes
        # the importer take it and its probe for one statement.
        return [ast.copy_location(ast.If(ast.Constant(True), [*statements, probe], []), node)]

    def _is_counted(self, node: ast.stmt) -> bool:
        """Whether the report should list the statement if it never runs."""
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_future_import = getattr(node, "module", None) == "__future__"
        is_outer_function = isinstance(node, _FUNCTIONS) and not self._function_depth
        return not (is_docstring or is_future_import or is_outer_function or self._path == EXAMPLES_FILE)

    def _reading_of_target(self, node: ast.stmt) -> list[ast.stmt]:
        """A statement that observes the target of `+=`. It is read too, but Python gives that no expression to wrap."""
        if not isinstance(node, ast.AugAssign):
            return []
        if any(isinstance(part, ast.Call) for part in ast.walk(node.target)):  # The call would run twice.
            return []
        reading: Any = copy.deepcopy(node.target)
        reading.ctx = ast.Load()
        return [ast.copy_location(ast.Expr(self.visit(reading)), node)]


def _observer_call(method: str, origin: ast.AST, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(OBSERVER_NAME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), origin)


def _operands_of(node: ast.AST) -> dict[str, ast.AST]:
    """What a call's or a subscript's result may share memory with, by the names that the tags use."""
    if isinstance(node, ast.Subscript):
        return {RECEIVER: node.value}
    if not isinstance(node, ast.Call):
        return {}
    operands: dict[str, ast.AST] = {str(position): argument for position, argument in enumerate(node.args)}
    operands |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
    if isinstance(node.func, ast.Attribute):
        operands[RECEIVER] = node.func.value
    return operands
