"""The first stage: what the text of a kernel file shows without running it."""

import ast

from maxagent.judge.languages import imported_packages
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.knobs import KnobError, read_knobs
from maxagent.source_files import describe_syntax_error, parse_source


def lint(source: str) -> None:
    """Raise `Rejected` for a file that does not parse, has a malformed knob, or imports maxagent."""
    try:
        tree = parse_source(source)
        read_knobs(source)
    except SyntaxError as error:
        raise Rejected("invalid", describe_syntax_error(error)) from None
    except KnobError as error:
        raise Rejected("invalid", str(error)) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and "maxagent" in imported_packages(node):
            raise Rejected("invalid", f"line {node.lineno}: a kernel must stand alone; remove the maxagent import")
