"""Which language a file is written in, as far as its imports show."""

import ast
from typing import Literal

from maxagent.source_files import parse_source

Language = Literal["FlyDSL", "Triton", "JAX", "PyTorch"]

# The first of these that a file imports names its language, since FlyDSL and Triton kernels also import PyTorch.
_LANGUAGES: dict[str, Language] = {"flydsl": "FlyDSL", "triton": "Triton", "jax": "JAX", "torch": "PyTorch"}


def language_of(source: str) -> Language | None:
    """The language of a file, or None if it imports none of them or cannot be parsed."""
    try:
        tree = parse_source(source)
    except SyntaxError:
        return None
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {package for node in imports for package in imported_packages(node)}
    return next((language for package, language in _LANGUAGES.items() if package in packages), None)


def imported_packages(node: ast.Import | ast.ImportFrom) -> set[str]:
    """The top-level packages that one import statement names."""
    modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    if isinstance(node, ast.ImportFrom) and node.level:
        return set()
    return {module.partition(".")[0] for module in modules}
