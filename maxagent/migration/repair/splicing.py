"""Putting one rewritten function into a migrated file, and leaving every other byte as it was."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.syntax import functions_in, names_in, support_alias
from maxagent.source_files import bound_name, describe_syntax_error, parse_source, variables_in

ALLOWED_PACKAGES = ("jax", "flax", "numpy", "math", "functools", "itertools", "operator", "typing")
# The comment above a function that a model wrote. Later migrations know repairs by it.
CREDIT = "Written by {model}, and verified against PyTorch on the examples."
CREDIT_COMMENT = re.compile("# " + re.escape(CREDIT).replace(r"\{model\}", "(.+)"))

_FORBIDDEN_NAMES = frozenset("open exec eval compile globals __import__ __builtins__".split())
# An answer may use these without importing them.
_USUAL_IMPORTS = {
    "math": "import math",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "nnx": "from flax import nnx",
}


class SpliceError(Exception):
    """An answer cannot be spliced in. The message tells its author what to change."""


@dataclass(frozen=True)
class Spliced:
    """A file's new source, and the function that was replaced, such as `helper` or `Block.__call__`."""

    source: str
    function: str


@dataclass(frozen=True)
class _OfferedFunction:
    """A function of an answer: as `ast` has it, to be examined, and as libcst has it, with its comments and layout."""

    node: ast.FunctionDef
    text: cst.FunctionDef


def splice(source: str, answer: str, suspect: str, model: str) -> Spliced:
    """Replace one function of `source` with its version in `answer`, under a comment that credits `model`.

    The answer may also hold imports and new helpers. A method without its `class` line is taken to be of the same
    class as `suspect`, the function that was asked for. Raises `SpliceError`.
    """
    answer_tree, answer_text = _parse_answer(answer)
    tree = parse_source(source)
    existing, taken_names = functions_in(tree), names_in(tree)
    _require_plain_jax(answer_tree, taken_names)

    offered = _offered_functions(answer_tree, answer_text, suspect)
    function = _the_changed_function(offered, existing)
    helpers = [name for name in offered if name not in existing]
    if clash := next((name for name in helpers if "." in name or name in taken_names), None):
        raise SpliceError(f"{clash} cannot be added; a helper goes at the top level, under a new name")

    used_names = {variable for name in (function, *helpers) for variable in variables_in(offered[name].node)}
    module = cst.parse_module(source)
    body: list[cst.BaseStatement] = list(module.body)
    place = _place_of_definition(body, function.partition(".")[0])
    new_helpers = [_after_two_lines(_credited(offered[name].text, model)) for name in helpers if name in used_names]
    body[place : place + 1] = [*new_helpers, _with_function(body[place], _credited(offered[function].text, model))]

    after_imports = next((index for index, node in enumerate(body) if not _is_docstring_or_import(node)), 0)
    imports = _missing_imports(answer_tree, tree, used_names, support_alias(source))
    body[after_imports:after_imports] = map(cst.parse_statement, imports)
    return Spliced(module.with_changes(body=body).code, function)


def forbidden_package(node: ast.Import | ast.ImportFrom) -> str | None:
    """The first package that the statement imports in a way that a repair may not, if there is one."""
    for alias in node.names:
        package = (getattr(node, "module", None) or alias.name).partition(".")[0]
        is_relative = bool(getattr(node, "level", 0))
        if package not in (*ALLOWED_PACKAGES, SUPPORT_MODULE) or alias.name == "*" or is_relative:
            return package
    return None


def _parse_answer(answer: str) -> tuple[ast.Module, cst.Module]:
    try:
        return parse_source(answer), cst.parse_module(answer)
    except SyntaxError as error:
        raise SpliceError(describe_syntax_error(error)) from None
    except cst.ParserSyntaxError as error:
        raise SpliceError(f"syntax error: {error.message}") from None


def _require_plain_jax(answer: ast.Module, taken_names: set[str]) -> None:
    """Refuse what could do more than compute. The verifier runs the code confined, but its owner will not."""
    if not all(isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef) for node in answer.body):
        raise SpliceError("only imports, functions and a class line may stand at the top level")
    if forbidden := sorted(variables_in(answer) & (_FORBIDDEN_NAMES - taken_names)):
        raise SpliceError(f"it may not use {forbidden[0]}")
    for node in ast.walk(answer):
        if isinstance(node, ast.Import | ast.ImportFrom) and (package := forbidden_package(node)):
            raise SpliceError(f"it may import only names from {', '.join(ALLOWED_PACKAGES)}, and it imports {package}")


def _offered_functions(tree: ast.Module, text: cst.Module, suspect: str) -> dict[str, _OfferedFunction]:
    """The answer's functions, by the names that they would have in the file."""
    texts = _function_texts(text)
    suspect_class, _, suspect_method = suspect.partition(".")
    offered = {}
    for name, node in functions_in(tree).items():
        looks_like_a_method = _first_parameter(node) == "self" or name == suspect_method
        is_bare_method = "." not in name and bool(suspect_method) and looks_like_a_method
        offered[f"{suspect_class}.{name}" if is_bare_method else name] = _OfferedFunction(node, texts[name])
    return offered


def _function_texts(module: cst.Module) -> dict[str, cst.FunctionDef]:
    """What `functions_in` gives, for libcst."""
    functions = {}
    for node in module.body:
        if isinstance(node, cst.FunctionDef):
            functions[node.name.value] = node
        elif isinstance(node, cst.ClassDef):
            methods = (member for member in node.body.body if isinstance(member, cst.FunctionDef))
            functions |= {f"{node.name.value}.{method.name.value}": method for method in methods}
    return functions


def _first_parameter(function: ast.FunctionDef) -> str | None:
    return next((node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)), None)


def _the_changed_function(offered: dict[str, _OfferedFunction], existing: dict[str, ast.FunctionDef]) -> str:
    """The name of the one function that the answer changes. Models often repeat others as they are."""
    changed = [name for name in offered if name in existing and not _is_same(offered[name].node, existing[name])]
    if len(changed) != 1:
        raise SpliceError(f"it must change exactly one function of the translation, and it changes {len(changed)}")
    (name,) = changed
    if not _is_called_alike(offered[name].node.args, existing[name].args):
        raise SpliceError(f"{name} must keep its parameters: {ast.unparse(existing[name].args)}")
    return name


def _is_same(new: ast.AST, old: ast.AST) -> bool:
    return ast.dump(new) == ast.dump(old)


def _is_called_alike(new: ast.arguments, old: ast.arguments) -> bool:
    if _parameter_names(new) != _parameter_names(old) or len(new.defaults) != len(old.defaults):
        return False
    return all(map(_may_replace_default, [*new.defaults, *new.kw_defaults], [*old.defaults, *old.kw_defaults]))


def _parameter_names(parameters: ast.arguments) -> list[list[str]]:
    """The names of each kind of parameter."""
    kinds = parameters.posonlyargs, parameters.args, [parameters.vararg], parameters.kwonlyargs, [parameters.kwarg]
    return [[parameter.arg for parameter in kind if parameter] for kind in kinds]


def _may_replace_default(new: ast.expr | None, old: ast.expr | None) -> bool:
    """The examples may never use a default, so it must stay. Only one that is computed can be at fault, and change."""
    if new is None or old is None:
        return new is old
    is_computed = any(isinstance(node, ast.Call | ast.Attribute) for node in ast.walk(old))
    return is_computed or _is_same(new, old)


def _missing_imports(answer: ast.Module, file: ast.Module, used_names: set[str], alias_of_support: str) -> list[str]:
    """The import statements for those of `used_names` that the file does not have yet."""
    statements = {**_USUAL_IMPORTS, alias_of_support: f"import {SUPPORT_MODULE}"}
    if alias_of_support != SUPPORT_MODULE:
        statements[alias_of_support] += f" as {alias_of_support}"
    for node in answer.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            statements |= {bound_name(alias): f"{origin}import {ast.unparse(alias)}" for alias in node.names}

    definitions = [node for node in file.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    other_statements = [node for node in file.body if node not in definitions]
    global_names = names_in(ast.Module(other_statements, [])) | {getattr(node, "name", "") for node in file.body}
    return [statement for name, statement in statements.items() if name in used_names - global_names]


def _place_of_definition(body: Sequence[cst.BaseStatement], name: str) -> int:
    """The index of the last class or function of that name, which is the one that counts."""
    return max(
        index
        for index, node in enumerate(body)
        if isinstance(node, cst.ClassDef | cst.FunctionDef) and node.name.value == name
    )


def _credited(function: cst.FunctionDef, model: str) -> cst.FunctionDef:
    comment = cst.Comment(f"# {CREDIT.format(model=model)}")
    return function.with_changes(leading_lines=[cst.EmptyLine(comment=comment)])


def _after_two_lines(function: cst.FunctionDef) -> cst.FunctionDef:
    return function.with_changes(leading_lines=[cst.EmptyLine(), cst.EmptyLine(), *function.leading_lines])


def _with_function(owner: cst.BaseStatement, new: cst.FunctionDef) -> cst.BaseStatement:
    """Put a function in the place of its namesake. `owner` is that old function, or its class."""
    members = owner.body.body if isinstance(owner, cst.ClassDef) else [owner]
    functions = [member for member in members if isinstance(member, cst.FunctionDef)]
    old = [function for function in functions if function.name.value == new.name.value][-1]
    kept_lines = [line for line in old.leading_lines if not _is_about_the_old_function(line)]
    new = new.with_changes(leading_lines=[*kept_lines, *new.leading_lines])
    return new if old is owner else cst.ensure_type(owner.deep_replace(old, new), cst.ClassDef)


def _is_about_the_old_function(line: cst.EmptyLine) -> bool:
    """Whether it is a comment of ours, which no longer holds once the function below it is replaced."""
    comment = line.comment.value if line.comment else ""
    return comment.startswith("# TODO(migration)") or bool(CREDIT_COMMENT.fullmatch(comment))


def _is_docstring_or_import(node: cst.CSTNode) -> bool:
    match node:
        case cst.SimpleStatementLine(body=[cst.Import() | cst.ImportFrom() | cst.Expr(value=cst.BaseString()), *_]):
            return True
    return False
