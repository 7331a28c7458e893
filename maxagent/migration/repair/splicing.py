"""Putting one rewritten function into a migrated file, and leaving every other byte as it was."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.source_files import bound_name, describe_syntax_error, parse_source

PACKAGES = ("jax", "flax", "numpy", "math", "functools", "itertools", "operator", "typing")
# The comment above a function that a model wrote. Later migrations know repairs by it.
REMARK = "Written by {model}, and verified against PyTorch on the examples."
CREDIT = re.compile("# " + re.escape(REMARK).replace(r"\{model\}", "(.+)"))

_FORBIDDEN = frozenset("open exec eval compile globals __import__ __builtins__".split())
_USUAL_IMPORTS = {
    "math": "import math",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "nnx": "from flax import nnx",
}


class SpliceError(Exception):
    """The message tells the function's author what to change."""


@dataclass(frozen=True)
class Spliced:
    """`function` is a name such as `helper` or `Block.__call__`."""

    source: str
    function: str


def functions_in(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    """Those at the top level, and the methods of the classes there."""
    found = {}
    for node in tree.body:
        prefix, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        found.update({prefix + one.name: one for one in members if isinstance(one, ast.FunctionDef)})
    return found


def support_alias(source: str) -> str:
    if imported := re.search(rf"(?m)^import {SUPPORT_MODULE}(?: as (\w+))?", source):
        return imported[1] or SUPPORT_MODULE
    return SUPPORT_MODULE if "support" in _names(parse_source(source)) else "support"


def splice(source: str, answer: str, suspect: str, remark: str) -> Spliced:
    """`answer` holds the function, and perhaps imports and new helpers. A method given bare is of `suspect`'s class."""
    try:
        given, nodes = parse_source(answer), cst.parse_module(answer).body
    except SyntaxError as error:
        raise SpliceError(describe_syntax_error(error)) from None
    except cst.ParserSyntaxError as error:
        raise SpliceError(f"syntax error: {error.message}") from None
    tree = parse_source(source)
    existing, taken = functions_in(tree), _names(tree)
    _require_plain_jax(given, taken)
    offered = {_qualified(name, one, suspect): one for name, one in functions_in(given).items()}
    changed = [name for name in offered if name in existing and ast.dump(offered[name]) != ast.dump(existing[name])]
    if len(changed) != 1:
        raise SpliceError(f"it must change exactly one function of the translation, and it changes {len(changed)}")
    (function,), helpers = changed, [name for name in offered if name not in existing]
    if not _is_called_alike(offered[function].args, kept := existing[function].args):
        raise SpliceError(f"{function} must keep its parameters: {ast.unparse(kept)}")
    if clash := next((name for name in helpers if "." in name or name in taken), None):
        raise SpliceError(f"{clash} cannot be added; a helper goes at the top level, under a new name")

    used = {name for one in (function, *helpers) for name in _reads(offered[one])}
    written = dict(_definitions(nodes))
    marked = {
        _qualified(name, one, suspect): _marked(written[name], remark) for name, one in functions_in(given).items()
    }
    module, owner = cst.parse_module(source), function.partition(".")[0]
    body: list[cst.BaseStatement] = list(module.body)
    place = max(index for index, node in enumerate(body) if getattr(getattr(node, "name", ""), "value", "") == owner)
    added = [_after_two_lines(marked[name]) for name in helpers if name in used]
    body[place : place + 1] = [*added, _with_function(body[place], marked[function])]
    first = next((index for index, node in enumerate(body) if not _is_heading(node)), 0)
    body[first:first] = map(cst.parse_statement, _missing_imports(given, tree, used, support_alias(source)))
    return Spliced(module.with_changes(body=body).code, function)


def _qualified(name: str, function: ast.FunctionDef, suspect: str) -> str:
    is_bare_method = (
        "." not in name and "." in suspect and (_parameters(function)[:1] == ["self"] or suspect.endswith(f".{name}"))
    )
    return f"{suspect.partition('.')[0]}.{name}" if is_bare_method else name


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def _is_called_alike(new: ast.arguments, old: ast.arguments) -> bool:
    """The examples may never use a default. Only one that is computed can be at fault, and so may change."""

    def described(given: ast.arguments) -> list[object]:
        groups = given.posonlyargs, given.args, [given.vararg], given.kwonlyargs, [given.kwarg]
        return [len(given.defaults), *([one and one.arg for one in group] for group in groups)]

    defaults = zip([*new.defaults, *new.kw_defaults], [*old.defaults, *old.kw_defaults], strict=False)
    return described(new) == described(old) and all(
        (one and ast.dump(one)) == (other and ast.dump(other))
        or (one and other and any(isinstance(node, ast.Call | ast.Attribute) for node in ast.walk(other)))
        for one, other in defaults
    )


def _reads(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _names(tree: ast.Module) -> set[str]:
    """Every name that it reads, defines or imports."""
    defined = {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    return _reads(tree) | defined | {bound_name(node) for node in ast.walk(tree) if isinstance(node, ast.alias)}


def _require_plain_jax(given: ast.Module, taken: set[str]) -> None:
    """The verifier runs it confined, but its owner will not."""
    if not all(isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef) for node in given.body):
        raise SpliceError("only imports, functions and a class line may stand at the top level")
    if forbidden := sorted(_reads(given) & _FORBIDDEN - taken):
        raise SpliceError(f"it may not use {forbidden[0]}")
    for node in ast.walk(given):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            package = (getattr(node, "module", None) or alias.name).partition(".")[0]
            if package not in (*PACKAGES, SUPPORT_MODULE) or alias.name == "*" or getattr(node, "level", None):
                raise SpliceError(f"it may import only names from {', '.join(PACKAGES)}, and it imports {package}")


def _missing_imports(given: ast.Module, tree: ast.Module, used: set[str], alias: str) -> list[str]:
    lines = {**_USUAL_IMPORTS, alias: f"import {SUPPORT_MODULE}" + f" as {alias}" * (alias != SUPPORT_MODULE)}
    for node in given.body:
        for one in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            lines[bound_name(one)] = f"{origin}import {ast.unparse(one)}"
    plain = [node for node in tree.body if not isinstance(node, ast.ClassDef | ast.FunctionDef)]
    bound = _names(ast.Module(plain, [])) | {getattr(node, "name", "") for node in tree.body}
    return [line for name, line in lines.items() if name in used - bound]


def _definitions(nodes: Sequence[cst.CSTNode]) -> Iterator[tuple[str, cst.FunctionDef]]:
    for node in nodes:
        prefix, members = (f"{node.name.value}.", node.body.body) if isinstance(node, cst.ClassDef) else ("", [node])
        yield from ((prefix + one.name.value, one) for one in members if isinstance(one, cst.FunctionDef))


def _marked(function: cst.FunctionDef, remark: str) -> cst.FunctionDef:
    return function.with_changes(leading_lines=[cst.EmptyLine(comment=cst.Comment(f"# {remark}"))])


def _after_two_lines(function: cst.FunctionDef) -> cst.FunctionDef:
    return function.with_changes(leading_lines=[cst.EmptyLine(), cst.EmptyLine(), *function.leading_lines])


def _with_function(owner: cst.BaseStatement, new: cst.FunctionDef) -> cst.BaseStatement:
    """`owner` is the old function, or its class."""
    members = owner.body.body if isinstance(owner, cst.ClassDef) else [owner]
    old = [one for one in members if isinstance(one, cst.FunctionDef) and one.name.value == new.name.value][-1]
    kept = [line for line in old.leading_lines if not (line.comment and _is_stale(line.comment.value))]
    new = new.with_changes(leading_lines=[*kept, *new.leading_lines])
    return new if old is owner else cst.ensure_type(owner.deep_replace(old, new), cst.ClassDef)


def _is_stale(comment: str) -> bool:
    """Of a function that is being replaced."""
    return comment.startswith("# TODO(migration)") or bool(CREDIT.fullmatch(comment))


def _is_heading(node: cst.CSTNode) -> bool:
    """A docstring or an import."""
    match node:
        case cst.SimpleStatementLine(body=[cst.Import() | cst.ImportFrom() | cst.Expr(value=cst.BaseString()), *_]):
            return True
    return False
