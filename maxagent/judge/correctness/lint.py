"""The first stage: what the text of a kernel file shows without running it."""

import ast
import contextlib

from maxagent.judge.languages import imported_packages
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.imports.record import DamagedRecord, imported_files
from maxagent.kernels.knobs import KnobError, read_knobs
from maxagent.source_files import describe_syntax_error, parse_source


def lint(source: str) -> None:
    """Raise `Rejected` for a file that does not parse, has a malformed knob, or imports maxagent, even indirectly."""
    try:
        tree = parse_source(source)
        read_knobs(source)
        imported = imported_files(source)
    except SyntaxError as error:
        raise Rejected("invalid", describe_syntax_error(error)) from None
    except (KnobError, DamagedRecord) as error:
        raise Rejected("invalid", str(error)) from None
    _refuse_maxagent(tree, "line")
    for path, text in imported.items():
        if "maxagent" in text:  # Parsing a whole package for each candidate would take seconds.
            with contextlib.suppress(SyntaxError):  # It is reported if the file is ever imported.
                _refuse_maxagent(parse_source(text), f"{path}, line")


def _refuse_maxagent(tree: ast.Module, where: str) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and "maxagent" in imported_packages(node):
            raise Rejected("invalid", f"{where} {node.lineno}: a kernel must stand alone; remove the maxagent import")
