"""Running new examples against a migration whose support library was cut for other code."""

import ast
import types
from typing import Any

from maxagent.migration.support_library import SUPPORT_MODULE, imported_support_modules


def extend_support(source: str) -> None:
    """Add to the project's support library what it lacks of `source`. New examples may use more than the model did."""
    extra = types.ModuleType(SUPPORT_MODULE)
    exec(source, vars(extra))
    namespace = vars(__import__(SUPPORT_MODULE))
    for module in imported_support_modules():  # The new parts must share the private ones that the package has.
        _add_missing(namespace, vars(module))
    lacking = [node for node in ast.parse(source).body if getattr(node, "name", "") not in namespace]
    _add_missing(namespace, vars(extra))
    # They are defined once more, so that they refer to the project's own classes and not to copies of those.
    run_definitions(lacking, SUPPORT_MODULE, namespace)


def _add_missing(namespace: dict[str, Any], additions: dict[str, Any]) -> None:
    namespace.update({name: value for name, value in additions.items() if name not in namespace})


def run_definitions(statements: list[ast.stmt], filename: str, namespace: dict[str, Any]) -> None:
    """Define the functions and classes among some statements, and pass over the others."""
    definitions: list[ast.stmt] = [node for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    exec(compile(ast.Module(definitions, []), filename, "exec"), namespace)
