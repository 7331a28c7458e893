"""Building as much of a model as can be built, so that a constructor which raises does not hide its children."""

import ast
import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_HANDLE = "_lenient_building"  # The built-in name by which transformed code reaches the `LenientBuilding`.
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# These would mean something else inside a lambda.
_FRAME_BOUND_NODES = ast.Yield | ast.YieldFrom | ast.NamedExpr | ast.Await
_FRAME_BOUND_NAMES = ("super", "locals", "vars", "eval")


class _Unbuilt:
    """Stands for what a failed call or statement should have given."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error

    __bool__ = __call__


class LenientBuilding:
    """Inside `active`, the functions of transformed files go on past a statement or an argument that raises."""

    def __init__(self) -> None:
        self._is_active = False
        # By identity, each object whose constructor met a failure. It is held, so that no other gets its identity.
        self._incomplete: dict[int, tuple[Any, Exception]] = {}
        setattr(builtins, _HANDLE, self)

    def transform(self, tree: ast.Module) -> ast.Module:
        """Guard each statement of the file's functions. Outside `active` they behave as before."""
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.FunctionDef) and _may_go_on(node):
                node.body = [_guarded(statement) for statement in node.body]
        return ast.fix_missing_locations(tree)

    @contextlib.contextmanager
    def active(self, is_active: bool) -> Iterator[None]:
        self._is_active = is_active
        try:
            yield
        finally:
            self._is_active = False

    def failure_in(self, model: Any) -> Exception | None:
        """What was passed over in the constructor of `model` or of one of its parts, or in an argument of theirs."""
        for module in model.modules():
            if id(module) in self._incomplete:
                _, error = self._incomplete[id(module)]
                return error
            if unbuilt := [value for value in vars(module).values() if isinstance(value, _Unbuilt)]:
                return unbuilt[0].error
        return None

    # What follows is called by the transformed code.

    def attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            return self.failed(error)

    def failed(self, error: Exception) -> _Unbuilt:
        """Mark every object that is under construction as incomplete, and return a stand-in for the value."""
        if not self._is_active:
            raise error
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
                instance = frame.f_locals.get(frame.f_code.co_varnames[0])
                self._incomplete.setdefault(id(instance), (instance, error))
        return _Unbuilt(error)


def _may_go_on(function: ast.FunctionDef) -> bool:
    """Whether a function may pass over its failures. Python counts on those of the kinds that are named here."""
    is_special = function.name.startswith("__") and function.name not in ("__init__", "__post_init__")
    is_property = any("property" in ast.unparse(decorator) for decorator in function.decorator_list)
    is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))
    return not (is_special or is_property or is_generator)


def _guarded(statement: ast.stmt) -> ast.stmt:
    """The statement inside a `try`. If it fails, what it should have assigned or returned is an `_Unbuilt`."""
    if isinstance(statement, _SCOPES | ast.Try | ast.Global | ast.Nonlocal):
        return statement
    if isinstance(statement, ast.For | ast.If | ast.With):
        statement.body = [_guarded(inner) for inner in statement.body]
        if not isinstance(statement, ast.With):
            statement.orelse = [_guarded(inner) for inner in statement.orelse]
    elif not isinstance(statement, ast.While):  # With its body guarded, a loop might never end.
        statement = _GuardedCalls().visit(statement)
    recovery = f"{_HANDLE}.failed(_error)"
    if isinstance(statement, ast.Return):
        recovery = f"return {recovery}"
    elif isinstance(statement, ast.Assign):
        names = [target.id for target in statement.targets if isinstance(target, ast.Name)]
        recovery = " = ".join([*names, recovery])
    guarded: Any = ast.parse(f"try: pass\nexcept Exception as _error: {recovery}").body[0]
    for node in ast.walk(guarded):
        ast.copy_location(node, statement)
    guarded.body = [statement]
    return guarded


class _GuardedCalls(ast.NodeTransformer):
    """Guards each call alone. In `Sequential(Unsupported(), Block())`, the block is still built and keeps its place."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        needs_its_frame = any(
            isinstance(inner, _FRAME_BOUND_NODES) or getattr(inner, "id", None) in _FRAME_BOUND_NAMES
            for inner in ast.walk(node)
        )
        self.generic_visit(node)
        if needs_its_frame:
            return node
        attempt: Any = ast.parse(f"{_HANDLE}.attempt(lambda: 0)", mode="eval").body
        for inner in ast.walk(attempt):
            ast.copy_location(inner, node)
        attempt.args[0].body = node
        return attempt
