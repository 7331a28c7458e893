"""Small questions about a migrated file's syntax tree, which the translation and its repairs share."""

import ast
import re

from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.source_files import bound_name, parse_source, variables_in


def functions_in(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    """The top-level functions and the methods of the top-level classes, by names such as `Block.__call__`."""
    functions = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            functions[node.name] = node
        elif isinstance(node, ast.ClassDef):
            methods = (member for member in node.body if isinstance(member, ast.FunctionDef))
            functions |= {f"{node.name}.{method.name}": method for method in methods}
    return functions


def name_in_pytorch(function: str) -> str:
    """The name that a migrated function has in the original."""
    return function.replace(".__call__", ".forward")


def names_in(tree: ast.Module) -> set[str]:
    """Every name that a file reads, defines or imports."""
    defined = {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    imported = {bound_name(node) for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return variables_in(tree) | defined | imported


def support_alias(source: str) -> str:
    """The name under which a file imports the support library, or under which it could."""
    if imported := re.search(rf"(?m)^import {SUPPORT_MODULE}(?: as (\w+))?", source):
        return imported[1] or SUPPORT_MODULE
    return SUPPORT_MODULE if "support" in names_in(parse_source(source)) else "support"
