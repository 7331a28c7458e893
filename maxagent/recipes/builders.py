"""Cutting an examples file down to the code that builds one example's model."""

import ast
import copy

_FUNCTION = "build_model"


def builders_of(examples: str) -> list[str]:
    """For each `yield` of `examples()`, a file whose `build_model()` returns the model that it first yields."""
    tree = ast.parse(examples)
    return [_builder(copy.deepcopy(tree), index) for index in range(len(_yields(tree)))]


def _examples_function(tree: ast.Module) -> ast.FunctionDef | None:
    return next((node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "examples"), None)


def _yields(tree: ast.Module) -> list[ast.Yield]:
    function = _examples_function(tree)
    found = [node for node in ast.walk(function) if isinstance(node, ast.Yield)] if function else []
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _builder(tree: ast.Module, index: int) -> str:
    function = _examples_function(tree)
    assert function is not None
    chosen = _yields(tree)[index]
    function.name = _FUNCTION
    _ReturnOneModel(chosen).visit(function)
    returns = [place for place, statement in enumerate(function.body) if isinstance(statement, ast.Return)]
    function.body = function.body[: returns[0] + 1] if returns else function.body
    while _drop_unused(function, function) | _drop_unused(tree, tree):
        pass
    if not any(isinstance(node, ast.Name) and node.id == "rngs" for node in ast.walk(function)):
        function.args.kwonlyargs, function.args.kw_defaults = (
            [],
            [],
        )  # The rewriter's, which no statement is left to use.
    return ast.unparse(ast.fix_missing_locations(tree)) + "\n"


class _ReturnOneModel(ast.NodeTransformer):
    def __init__(self, chosen: ast.Yield) -> None:
        self._chosen = chosen

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if node.value is self._chosen:
            example = self._chosen.value or ast.Constant(None)
            is_written_out = isinstance(example, ast.Tuple) and example.elts
            return ast.Return(example.elts[0] if is_written_out else ast.Subscript(example, ast.Constant(0)))  # type: ignore[attr-defined]
        is_noise = isinstance(node.value, ast.Yield | ast.YieldFrom | ast.Constant)
        return ast.Pass() if is_noise else node


def _drop_unused(block: ast.Module | ast.FunctionDef, scope: ast.AST) -> bool:
    """Remove the block's statements that only bind names which nothing else reads. True if there were any."""
    kept = []
    for statement in block.body:
        own = set(ast.walk(statement))
        read = {node.id for node in ast.walk(scope) if isinstance(node, ast.Name) and node not in own}
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [alias for alias in statement.names if alias.name == "*" or _bound(alias) in read]
        names = None if _calls_a_method(statement, scope) else _bound_names(statement)
        if names is None or names & {*read, _FUNCTION, "*"}:
            kept.append(statement)
    has_changed = len(kept) < len(block.body)
    block.body = kept
    return has_changed


def _calls_a_method(statement: ast.stmt, scope: ast.AST) -> bool:
    """Whether an assignment calls a method of some variable, and so may change it, as `_ = model.resize(8)` does."""
    if not isinstance(statement, ast.Assign):
        return False
    variables = {node.id for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    methods = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    owners = [node for method in methods if isinstance(method, ast.Attribute) for node in ast.walk(method)]
    return any(isinstance(owner, ast.Name) and owner.id in variables - {"rngs"} for owner in owners)


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_names(statement: ast.stmt) -> set[str] | None:
    """The names that a statement binds, or None if it may do more than that."""
    match statement:
        case ast.Import(names) | ast.ImportFrom(names=names):
            return {_bound(alias) for alias in names}
        case ast.FunctionDef(name=name, decorator_list=[]) | ast.ClassDef(name=name, decorator_list=[]):
            return {name}
        case ast.Pass() | ast.Expr(ast.Constant()):
            return set()
        case ast.Assign(targets):
            nodes = [node for target in targets for node in ast.walk(target)]
            if not any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
                return {node.id for node in nodes if isinstance(node, ast.Name)}
    return None
