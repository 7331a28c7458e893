"""Operator precedence, for putting brackets around new code only where it needs them."""

import ast
import enum


class Precedence(enum.IntEnum):
    """How tightly an expression holds together, from loosest to tightest, as in Python's grammar."""

    BARE_TUPLE = 0  # Also `:=` and `yield`.
    LAMBDA = 1  # The least that an argument, or the right side of an assignment, needs.
    CONDITIONAL = 2
    OR = 3  # The least that a branch of `a if b else c` needs.
    AND = 4
    NOT = 5
    COMPARISON = 6
    BIT_OR = 7
    BIT_XOR = 8
    BIT_AND = 9
    SHIFT = 10
    SUM = 11
    PRODUCT = 12
    UNARY = 13
    POWER = 14
    AWAIT = 15
    ATOM = 16


_PRECEDENCES: dict[type, Precedence] = {
    **dict.fromkeys((ast.Tuple, ast.NamedExpr, ast.Yield), Precedence.BARE_TUPLE),
    ast.Lambda: Precedence.LAMBDA,
    ast.IfExp: Precedence.CONDITIONAL,
    ast.Or: Precedence.OR,
    ast.And: Precedence.AND,
    ast.Not: Precedence.NOT,
    ast.Compare: Precedence.COMPARISON,
    ast.BitOr: Precedence.BIT_OR,
    ast.BitXor: Precedence.BIT_XOR,
    ast.BitAnd: Precedence.BIT_AND,
    **dict.fromkeys((ast.LShift, ast.RShift), Precedence.SHIFT),
    **dict.fromkeys((ast.Add, ast.Sub), Precedence.SUM),
    **dict.fromkeys((ast.Mult, ast.MatMult, ast.Div, ast.FloorDiv, ast.Mod), Precedence.PRODUCT),
    **dict.fromkeys((ast.USub, ast.UAdd, ast.Invert), Precedence.UNARY),
    ast.Pow: Precedence.POWER,
    ast.Await: Precedence.AWAIT,
}


def precedence_of(code: str) -> Precedence:
    """Return the precedence of an expression. Brackets around all of it make it an atom."""
    # A subscript attaches to the whole expression only if that is an atom.
    probe = ast.parse(f"({code}[0])", mode="eval").body
    if isinstance(probe, ast.Subscript):
        return Precedence.AWAIT if code.isdigit() else Precedence.ATOM  # `1.real` would not parse.
    return _of_node(probe)


def _of_node(node: ast.AST) -> Precedence:
    return _PRECEDENCES.get(type(getattr(node, "op", node)), Precedence.ATOM)


def precedence_needed(parent: ast.AST, child: ast.AST) -> Precedence:
    """Return the least precedence with which code can take the place of `child` without brackets."""
    match parent:
        case ast.BinOp(op=ast.Pow()):
            return Precedence.AWAIT if child is parent.left else Precedence.UNARY
        case ast.BinOp():
            return Precedence(_of_node(parent) + 1) if child is parent.right else _of_node(parent)
        case ast.UnaryOp():
            return _of_node(parent)
        case ast.Compare() | ast.BoolOp() | ast.IfExp():
            return Precedence(_of_node(parent) + 1)
        case ast.Starred():
            return Precedence.BIT_OR
        case ast.Attribute(value=base) | ast.Subscript(value=base) | ast.Call(func=base) if base is child:
            return Precedence.ATOM
    return Precedence.LAMBDA


def bracketed(code: str, needed: Precedence = Precedence.ATOM) -> str:
    """Return `code`, in brackets if it holds together less tightly than `needed`."""
    return code if precedence_of(code) >= needed else f"({code})"
