"""Taking PyTorch's imports out, and putting in what the new code needs."""

import ast
from collections.abc import Sequence

import libcst as cst

from maxagent.migration.analysis.torch_names import short_torch_name
from maxagent.migration.cases import EXAMPLES_FILE
from maxagent.migration.emit import SUPPORT_MODULE
from maxagent.migration.rules.context import Context
from maxagent.migration.rules.subscripts import needs_range_check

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
    """The migrated package has another name, so its imports of itself become relative."""
    if not isinstance(node, cst.ImportFrom) or node.relative:
        return node
    first, _, rest = context.file.imported_module(node).partition(".")
    if first != context.project.package or context.project.is_local(first) or context.file.path == EXAMPLES_FILE:
        return node
    dots = [cst.Dot()] * (context.file.path.count("/") + 1)
    return node.with_changes(module=cst.parse_expression(rest) if rest else None, relative=dots)


def import_lines(context: Context, code: ast.Module) -> list[cst.SimpleStatementLine]:
    """For the names that the rewritten `code` reads and the original did not bind."""
    read = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}
    settings = [_RANGE_CHECK] if needs_range_check(context) else []
    if settings:
        read.add("jax")
    lines = [line for name, line in _IMPORTS.items() if name in read and name not in context.file.top.bindings]
    if context.support in read:
        lines.append(f"import {SUPPORT_MODULE}" + f" as {context.support}" * (context.support != SUPPORT_MODULE))
    return [cst.ensure_type(cst.parse_statement(line), cst.SimpleStatementLine) for line in [*lines, *settings]]


def place_for_imports(context: Context, statements: Sequence[cst.BaseStatement]) -> int:
    """Where the first import of PyTorch stood, or else after the docstring and the imports at the top."""
    is_followed_by_setting = needs_range_check(context)
    for index, statement in enumerate(statements):
        match statement:
            case cst.SimpleStatementLine(body=[cst.Import() | cst.ImportFrom() as first, *_]):
                if not is_followed_by_setting and not without_torch(context, first):
                    return index
            case cst.SimpleStatementLine(body=[cst.Expr(value=cst.BaseString())]):
                continue
            case _:
                return index
    return len(statements)
