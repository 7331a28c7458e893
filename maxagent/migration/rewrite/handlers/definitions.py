"""Classes and functions: `forward` becomes `__call__`, and random streams are threaded through."""

from collections.abc import Sequence

import libcst as cst
import libcst.matchers as m

from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import count_name
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.whitespace import realigned, with_rngs_parameter
from maxagent.migration.rewrite.handlers import widths, writing_scopes
from maxagent.migration.rewrite.handlers.gradients import rewrite_decorators

_SYNTHETIC_CONSTRUCTOR = """\
def __init__(self, *args, rngs=None, **kwargs):
    rngs = {support}.make_rngs(rngs)
    super().__init__(*args, rngs=rngs, **kwargs)
    self.rngs = rngs.fork()
"""


def rewrite_class(context: Context, node: cst.ClassDef) -> cst.ClassDef:
    """Rewrite a class. One whose `forward` draws random numbers gets a constructor if it has none."""
    scope = context.file.scopes[node]
    rewritten = node.with_changes(
        decorators=rewrite_decorators(context, node),
        bases=[context.rewrite(base) for base in node.bases],
        body=context.rewrite(node.body),
    )
    if context.randomness.is_stored_by(scope) and not scope.method("__init__"):
        constructor = cst.parse_statement(_SYNTHETIC_CONSTRUCTOR.format(support=context.support))
        statements = _statements(rewritten)
        place = _after_docstring(statements)
        blank = [cst.EmptyLine(indent=False)]
        following = statements[place].leading_lines  # type: ignore[attr-defined]
        statements[place] = statements[place].with_changes(leading_lines=following or blank)
        constructor = constructor.with_changes(leading_lines=blank if place else ())
        return rewritten.with_deep_changes(rewritten.body, body=[*statements[:place], constructor, *statements[place:]])
    return rewritten


def rewrite_function(context: Context, node: cst.FunctionDef) -> cst.FunctionDef:
    """Rewrite a function, with the lines that its writes need, its new name, and its random stream."""
    scope, randomness = context.file.scopes[node], context.randomness
    rewritten = node.with_changes(
        decorators=rewrite_decorators(context, node),
        params=context.rewrite(node.params),
        returns=writing_scopes.return_annotation(context, scope, node.returns and context.rewrite(node.returns)),
        body=context.rewrite(node.body),
    )
    closing = writing_scopes.closing_lines(context, scope)
    rewritten = _with_lines(rewritten, closing, len(_statements(rewritten)))
    opening = writing_scopes.opening_lines(context, scope) + widths.opening_lines(context, scope)
    rewritten = _with_lines(rewritten, opening, _after_docstring(_statements(rewritten)))

    is_forward = randomness.is_stored_for(scope) and scope.outermost_function is scope
    if is_forward and scope.owner and not scope.owner.method("__call__"):
        shift = len("__call__") - len("forward")
        parameters = realigned(rewritten.params.params, rewritten.whitespace_before_params, shift)
        return rewritten.with_changes(
            name=cst.Name("__call__"), params=rewritten.params.with_changes(params=parameters)
        )
    if randomness.is_parameter_of(scope) and "rngs" not in scope.bindings:
        return _with_stream_parameter(context, scope, rewritten)
    return rewritten


def _with_stream_parameter(context: Context, scope: Scope, function: cst.FunctionDef) -> cst.FunctionDef:
    """Return the function with the parameter `rngs`, and with the lines that make a missing stream and store one."""
    function = function.with_changes(params=with_rngs_parameter(function.params, function.whitespace_before_params))
    stores = scope.name == "__init__" and scope.owner is not None and context.randomness.is_stored_by(scope.owner)
    lines = []
    if stores or _needs_own_stream(context, scope, function):
        lines.append(f"rngs = {context.support}.make_rngs(rngs)")
    if stores:
        lines.append(f"{scope.self_name}.rngs = rngs.fork()")
    statements = _statements(function)
    place = _after_docstring(statements)
    if place < len(statements) and _is_base_call_without_stream(statements[place]):
        place += 1
    return _with_lines(function, lines, place)


def _is_base_call_without_stream(statement: cst.BaseStatement) -> bool:
    """Return whether it is a `super().__init__()` that needs no stream, and so stays the first statement."""
    if not isinstance(statement, cst.SimpleStatementLine) or count_name(statement, "rngs"):
        return False
    return bool(m.findall(statement, m.Call(m.Attribute(attr=m.Name("__init__")))))


def _needs_own_stream(context: Context, scope: Scope, rewritten: cst.FunctionDef) -> bool:
    """Return whether the function must make a stream if it is given none.

    One that only hands its argument on, once, can leave that to its callee.
    """
    if not context.randomness.is_used_in(scope):
        return False
    body = rewritten.body
    hands_on = bool(m.findall(body, m.Arg(keyword=m.Name("rngs"), value=m.Name("rngs"))))
    only_hands_on = hands_on and count_name(body, "rngs") == 2  # The keyword and its value.
    has_loop = bool(m.findall(body, m.For() | m.While() | m.CompFor()))
    return has_loop or not only_hands_on


def _statements(node: cst.FunctionDef | cst.ClassDef) -> list[cst.BaseStatement]:
    if isinstance(node.body, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(node.body.body, trailing_whitespace=node.body.trailing_whitespace)]
    return list(cst.ensure_type(node.body, cst.IndentedBlock).body)


def _after_docstring(statements: Sequence[cst.BaseStatement]) -> int:
    """Return the index of the first statement that is not the docstring."""
    match statements:
        case [cst.SimpleStatementLine(body=[cst.Expr(value=cst.BaseString())]), *_]:
            return 1
    return 0


def _with_lines(function: cst.FunctionDef, lines: Sequence[str], place: int) -> cst.FunctionDef:
    """Return the function with these lines of code inserted before its statement at `place`."""
    if not lines:
        return function
    statements = _statements(function)
    statements[place:place] = map(cst.parse_statement, lines)
    block = function.body if isinstance(function.body, cst.IndentedBlock) else cst.IndentedBlock([])
    return function.with_changes(body=block.with_changes(body=statements))
