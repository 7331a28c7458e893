"""Running the migrated examples file, in which one model that cannot be built must not cost the ones after it."""

import ast
import builtins
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_HANDLE = "_maxagent_examples"


@dataclass(frozen=True)
class Example:
    """Built on demand, since a child checks only some of the examples. Call these before asking for the next."""

    model: Callable[[], Any]
    arguments: Callable[[], Any]


class ExampleGuard(ast.NodeTransformer):
    """Lets each statement of `examples()` fail on its own. What a failed one should have set is a `_Failed`."""

    def __init__(self) -> None:
        setattr(builtins, _HANDLE, self)

    def guard(self, tree: ast.Module) -> ast.Module:
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and node.name == "examples":
                self.generic_visit(node)
        return ast.fix_missing_locations(tree)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(value=ast.Yield(value=ast.Tuple(elts=[model, args, kwargs])) as yielding):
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
                recovery = " = ".join([*names, f"{_HANDLE}.failed(_error)"])
                guarded: Any = ast.parse(f"try: pass\nexcept Exception as _error: {recovery}").body[0]
                guarded.body = [node]
                return guarded
            case ast.FunctionDef() | ast.ClassDef():
                return node
        return self.generic_visit(node)

    def example(self, model: Callable[[], Any], arguments: Callable[[], Any]) -> Example:
        return Example(model, arguments)

    def failed(self, error: Exception) -> "_Failed":
        return _Failed(error)


class _Failed:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error


def as_example(yielded: Any) -> Example:
    return yielded if isinstance(yielded, Example) else Example(lambda: yielded[0], lambda: tuple(yielded[1:]))
