"""The first stage: what the text of a kernel file shows without running it."""

import ast

from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.knobs import KnobError, read_knobs
from maxagent.source_files import describe_syntax_error, parse_source


def lint(source: str) -> None:
    try:
        tree = parse_source(source)
        read_knobs(source)
    except SyntaxError as error:
        raise Rejected("invalid", describe_syntax_error(error)) from None
    except KnobError as error:
        raise Rejected("invalid", str(error)) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            if any(module.split(".")[0] == "maxagent" for module in modules):
                raise Rejected("invalid", f"line {node.lineno}: a kernel must stand alone; remove the maxagent import")
