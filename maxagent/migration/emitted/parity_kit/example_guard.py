"""Running the migrated examples file, in which one model that cannot be built must not cost the ones after it."""

import ast
import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_HANDLE = "_example_guard"


class PassedOver(Exception):
    """Raised in place of running a statement that has ended an earlier process."""


@dataclass(frozen=True)
class Example:
    """A model and its `(args, kwargs)`, built on demand because a process may check only some of the examples.

    Call both before asking for the next example, since they read the variables of the generator that yielded them.
    """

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
        """Rewrite an examples file in place, so that its statements report to this guard."""
        self.generic_visit(tree)
        return ast.fix_missing_locations(tree)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(value=ast.Constant()):  # A docstring, which may stand before an import from `__future__`.
                return node
            case ast.Expr(value=ast.Yield(value=ast.Tuple(elts=[model, args, kwargs])) as yielding):
                if _contains(node, ast.NamedExpr):  # Inside a lambda, its assignment would be lost.
                    return self.generic_visit(node)
                lazy: Any = ast.parse(f"{_HANDLE}.example(lambda: 0, lambda: 0)", mode="eval").body
                lazy.args[0].body, lazy.args[1].body = model, ast.Tuple([args, kwargs], ast.Load())
                yielding.value = lazy
                return node
            case ast.Assign() | ast.Expr() if not _contains(node, ast.Yield, ast.YieldFrom):
                names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
                return _guarded(node, [name.id for name in names if isinstance(name.ctx, ast.Store)])
            case ast.ImportFrom(module="__future__"):
                return node
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                bound = [alias.asname or alias.name.split(".")[0] for alias in aliases if alias.name != "*"]
                return _guarded(node, bound)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if name != "examples":
                return node
        return self.generic_visit(node)

    # The guarded code calls the methods below.

    def starting(self, line: int) -> str:
        """Name the statement that is about to run, or refuse it. In a loop it has another name for each example."""
        statement = f"line {line} after {self._yielded} examples"
        if statement in self.fatal:
            raise PassedOver(self.fatal[statement])
        return statement

    def example(self, model: Callable[[], Any], arguments: Callable[[], Any]) -> Example:
        """What the examples yield in place of `(model, args, kwargs)`."""
        self._yielded += 1

        def build() -> Any:
            try:
                return model()
            except NameError as error:  # A star import that failed has left no names to carry its error.
                raise self._last_error or error from None

        return Example(build, arguments)

    def failed(self, error: Exception) -> "Failed":
        """The value for the names that a statement would have set, had it not raised `error`."""
        self._last_error = error
        return Failed(error)


def _contains(node: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(inner, kinds) for inner in ast.walk(node))


def _guarded(statement: ast.stmt, names: list[str]) -> ast.stmt:
    """`statement` inside a `try`, whose handler sets each of `names` to a `Failed`."""
    recovery = " = ".join([*names, f"{_HANDLE}.failed(_error)"])
    guarded: Any = ast.parse(
        f"try: {_HANDLE}.starting({statement.lineno})\nexcept Exception as _error: {recovery}"
    ).body[0]
    guarded.body.append(statement)
    return guarded


class Failed:
    """Stands for a value whose statement failed, and raises that statement's error when it is used."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise self._error


def as_example(yielded: Any) -> Example:
    """An `Example`, also from the plain tuple of a `yield` that the guard left alone."""
    return yielded if isinstance(yielded, Example) else Example(lambda: yielded[0], lambda: tuple(yielded[1:]))
