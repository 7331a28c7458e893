"""Taking PyTorch's imports out, and putting in what the new code needs."""

import ast
from collections.abc import Sequence

import libcst as cst

from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.torch_names import NAMESPACES, short_torch_name
from maxagent.migration.rewrite.analysis.import_guards import is_placeholder
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers.references import torch_value
from maxagent.migration.rewrite.handlers.subscripts import needs_range_check
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.source_files import variables_in

_IMPORTS = {
    "contextlib": "import contextlib",
    "functools": "import functools",
    "math": "import math",
    "typing": "import typing",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "nnx": "from flax import nnx",
}
_RANGE_CHECK = '\njax.config.update("jax_check_static_indices", True)  # Or an index out of range would be clamped.'


def without_torch(context: Context, node: cst.Import | cst.ImportFrom) -> list[cst.BaseSmallStatement]:
    """Return what replaces an import statement: whatever it imports that is not PyTorch's."""
    if library := context.project.guards.optional_library(context.file, node):
        error = cst.parse_expression(f'ModuleNotFoundError("{library} needs PyTorch")')
        return [cst.Raise(error)]  # The code's own fallback takes over.
    return [*_other_imports(context, node), *_assignments(context, node)]


def _assignments(context: Context, node: cst.Import | cst.ImportFrom) -> list[cst.BaseSmallStatement]:
    """Return assignments for the imported names that must still be bound.

    Those are names that are PyTorch's on this path and something else on another.
    """
    scope, statements = context.file.scope_of[node], []
    for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
        name = alias.evaluated_alias or alias.evaluated_name.split(".")[0]
        home = scope.find(name)
        if home is None or len(home.bindings[name]) == 1:
            continue
        binding = next(binding for binding in home.bindings[name] if binding.node is node)
        found = context.project.imported(context.file, binding.imported)
        short = short_torch_name(found) if isinstance(found, str) else None
        if short is None or context.project.is_resolved_everywhere(home, name, binding):
            continue
        others = [other for other in home.bindings[name] if other is not binding]
        # Beside `None`, a namespace is only tested for: its members are translated where they are used.
        is_flag = short in NAMESPACES and all(map(is_placeholder, others))
        value = "jax" if is_flag else torch_value(context, node, short)
        statements.append(cst.Assign([cst.AssignTarget(cst.Name(name))], cst.parse_expression(value)))
    return list(statements)


def _other_imports(context: Context, node: cst.Import | cst.ImportFrom) -> list[cst.BaseSmallStatement]:
    """Return the statement with only its names that are not PyTorch's, or nothing if none are left."""
    module = context.file.imported_module(node) if isinstance(node, cst.ImportFrom) else ""

    def is_torch(dotted: str) -> bool:
        found = context.project.imported(context.file, dotted.lstrip("."))
        return isinstance(found, str) and short_torch_name(found) is not None

    if isinstance(node.names, cst.ImportStar):
        return [] if is_torch(module) else [_within_package(context, node)]
    kept = [alias for alias in node.names if not is_torch(f"{module}.{alias.evaluated_name}")]
    if kept and len(kept) < len(node.names):
        node = node.with_changes(names=[*kept[:-1], kept[-1].with_changes(comma=node.names[-1].comma)])
    return [_within_package(context, node)] if kept else []


def _within_package(context: Context, node: cst.Import | cst.ImportFrom) -> cst.BaseSmallStatement:
    """Return the import as a relative one, if it is of the project's own package, which gets another name."""
    if not isinstance(node, cst.ImportFrom) or node.relative:
        return node
    first, _, rest = context.file.imported_module(node).partition(".")
    if first != context.project.package or context.project.is_local(first) or context.file.path == EXAMPLES_FILE:
        return node
    dots = [cst.Dot()] * (context.file.path.count("/") + 1)
    return node.with_changes(module=cst.parse_expression(rest) if rest else None, relative=dots)


def import_lines(context: Context, code: ast.Module) -> list[cst.SimpleStatementLine]:
    """Return the imports of the names that the rewritten `code` reads and the original did not bind."""
    read = variables_in(code)
    settings = [_RANGE_CHECK] if needs_range_check(context) else []
    if settings:
        read.add("jax")
    lines = [line for name, line in _IMPORTS.items() if name in read and name not in context.file.top.bindings]
    if context.support in read:
        alias = "" if context.support == SUPPORT_MODULE else f" as {context.support}"
        lines.append(f"import {SUPPORT_MODULE}{alias}")
    return [cst.ensure_type(cst.parse_statement(line), cst.SimpleStatementLine) for line in [*lines, *settings]]


def place_for_imports(context: Context, statements: Sequence[cst.BaseStatement]) -> int:
    """Return the index at which to insert the new imports: where the first import of PyTorch stood, or else after the
    docstring and the imports at the top.
    """
    is_followed_by_setting = needs_range_check(context)
    for index, statement in enumerate(statements):
        match statement:
            case cst.SimpleStatementLine(body=[cst.Import() | cst.ImportFrom() as first, *_]):
                if not is_followed_by_setting and not _other_imports(context, first):
                    return index
            case cst.SimpleStatementLine(body=[cst.Expr(value=cst.BaseString())]):
                continue
            case _:
                return index
    return len(statements)
