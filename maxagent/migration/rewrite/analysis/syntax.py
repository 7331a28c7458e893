"""Small questions about libcst nodes that need no knowledge of the code around them."""

from typing import TypeVar

import libcst as cst
import libcst.matchers as m

Expression = TypeVar("Expression", bound=cst.BaseExpression)

_PRINTER = cst.Module([])


def code_of(node: cst.CSTNode) -> str:
    """Return the node's source code."""
    return _PRINTER.code_for_node(node)


def without_brackets(node: Expression) -> Expression:
    """Return the expression without the parentheses around it."""
    return node.with_changes(lpar=(), rpar=())


def bare_code(node: cst.BaseExpression) -> str:
    """Return the expression's source code without the parentheses around it, for use as an argument."""
    return code_of(without_brackets(node))


def called_name(call: cst.Call) -> str:
    """Return the last name of what is called, such as `relu` for `F.relu(x)`, or "" if it has none."""
    name = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return name.value if isinstance(name, cst.Name) else ""


def is_call_of(node: cst.CSTNode, function: str) -> bool:
    """Return whether the whole node is a call of the function with this dotted name."""
    return isinstance(node, cst.Call) and code_of(node.func) == function


def count_name(node: cst.CSTNode, name: str) -> int:
    """Return how often a name occurs as a variable, attribute or keyword. Comments and strings do not count."""
    return len(m.findall(node, m.Name(name)))


def keyword_of(argument: cst.Arg) -> str | None:
    """Return the argument's keyword, or None if it is positional."""
    return argument.keyword.value if argument.keyword else None


def has_keyword(node: cst.CSTNode, *keywords: str) -> bool:
    """Return whether the node is a call that passes any of these keywords."""
    return isinstance(node, cst.Call) and any(keyword_of(argument) in keywords for argument in node.args)


def index_values(node: cst.Subscript) -> list[cst.BaseExpression]:
    """Return the parts of an index that are not slices, such as `i` and `None` in `x[i, 1:, None]`."""
    return [element.slice.value for element in node.slice if isinstance(element.slice, cst.Index)]


def has_array_index(node: cst.Subscript) -> bool:
    """Return whether the index is one that no list or dictionary takes, such as `[:, 0]` or `[...]`."""
    has_ellipsis = any(isinstance(index, cst.Ellipsis) for index in index_values(node))
    has_slice = any(isinstance(element.slice, cst.Slice) for element in node.slice)
    return has_ellipsis or (has_slice and len(node.slice) > 1)


def unpacked(target: cst.BaseExpression) -> list[cst.BaseExpression]:
    """Return the single targets inside an assignment's target, such as `a`, `b` and `c` in `a, (b, c)`."""
    if isinstance(target, cst.Tuple | cst.List):
        return [part for element in target.elements for part in unpacked(element.value)]
    return [target]


def statements_of(body: cst.BaseSuite) -> list[cst.BaseStatement]:
    """Return the statements of a block, whether it is indented or follows the colon on the same line."""
    if isinstance(body, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(body.body)]
    return list(cst.ensure_type(body, cst.IndentedBlock).body)
