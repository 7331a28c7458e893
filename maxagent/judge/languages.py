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
        nodes = list(ast.walk(parse_source(source)))
    except SyntaxError:
        return None
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.partition(".")[0] for module in modules}
    return next((language for package, language in _LANGUAGES.items() if package in packages), None)
