"""Running the migrated examples file, in which one model that cannot be built must not cost the ones after it."""

import ast
import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_HANDLE = "_example_guard"


class PassedOver(Exception):
    """In place of a statement that would end the process."""


@dataclass(frozen=True)
class Example:
    """Built on demand, since a child checks only some of the examples. Call these before asking for the next."""

    model: Callable[[], Any]
    arguments: Callable[[], Any]


class ExampleGuard(ast.NodeTransformer):
    """Lets each statement fail on its own. What a failed one should have set is a `Failed`.

    `fatal` has the statements that ended an earlier process, and how. They fail without being run.
    """

    def __init__(self, fatal: Mapping[str, str]) -> None:
        self.fatal, self._yielded = fatal, 0
        self._last_error: Exception | None = None
        setattr(builtins, _HANDLE, self)

    def guard(self, tree: ast.Module) -> ast.Module:
        self.generic_visit(tree)
        return ast.fix_missing_locations(tree)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(value=ast.Constant()):  # A docstring, which may stand before an import from `__future__`.
                return node
            case ast.Expr(value=ast.Yield(value=ast.Tuple(elts=[model, args, kwargs])) as yielding) if not any(
                isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)
            ):
                lazy: Any = ast.parse(f"{_HANDLE}.example(lambda: 0, lambda: 0)", mode="eval").body
                lazy.args[0].body, lazy.args[1].body = model, ast.Tuple([args, kwargs], ast.Load())
                yielding.value = lazy
                return node
            case ast.Assign() | ast.Expr() if not any(
                isinstance(one, ast.Yield | ast.YieldFrom) for one in ast.walk(node)
            ):
                names = [
                    one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)
                ]
                return _guarded(node, names)
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases) if (
                getattr(node, "module", "") != "__future__"
            ):
                return _guarded(node, [one.asname or one.name.split(".")[0] for one in aliases if one.name != "*"])
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if name != "examples":
                return node
        return self.generic_visit(node)

    def starting(self, line: int) -> str:
        """Returns the statement's name. In a loop it has another for each example."""
        statement = f"line {line} after {self._yielded} examples"
        if statement in self.fatal:
            raise PassedOver(self.fatal[statement])
        return statement

    def example(self, model: Callable[[], Any], arguments: Callable[[], Any]) -> Example:
        self._yielded += 1

        def build() -> Any:
            try:
                return model()
            except NameError as error:  # A star import that failed has left no names to carry its error.
                raise self._last_error or error from None

        return Example(build, arguments)

    def failed(self, error: Exception) -> "Failed":
        self._last_error = error
        return Failed(error)


def _guarded(statement: ast.stmt, names: list[str]) -> ast.stmt:
    recovery = " = ".join([*names, f"{_HANDLE}.failed(_error)"])
    guarded: Any = ast.parse(
        f"try: {_HANDLE}.starting({statement.lineno})\nexcept Exception as _error: {recovery}"
    ).body[0]
    guarded.body.append(statement)
    return guarded


class Failed:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise self._error


def as_example(yielded: Any) -> Example:
    return yielded if isinstance(yielded, Example) else Example(lambda: yielded[0], lambda: tuple(yielded[1:]))
