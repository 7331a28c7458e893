"""Saying why a model did not run, in terms of the user's own files."""

import functools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.optimization.subject import REFUSED
from maxagent.sandbox.child import is_out_of_memory
from maxagent.source_files import describe_syntax_error, parse_source, read_source


def explains_failure(entry: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    @functools.wraps(entry)
    def run(subject: dict[str, Any], **arguments: Any) -> dict[str, Any]:
        try:
            return entry(subject, **arguments)
        except InputError as error:
            return {REFUSED: str(error)}
        except Exception as error:
            importer = next((one for one in sys.meta_path if isinstance(one, ProjectImporter)), None)
            if importer is None or is_out_of_memory(error):
                raise
            cause = _cause(error, importer, subject["examples_name"])
            return {REFUSED: f"{subject['name']} does not run: {cause}. Fix that and run again."}

    return run


def _cause(error: Exception, importer: ProjectImporter, examples_name: str) -> str:
    for file in sorted(importer.root.rglob("*.py")) if isinstance(error, SyntaxError) else ():
        try:
            parse_source(read_source(file))
        except SyntaxError as found:
            if (found.msg, found.lineno) == (error.args[0], getattr(error, "lineno", None)):
                return f"{file.relative_to(importer.root)} has a {describe_syntax_error(found)}"
    cause = str(RaisedError.of(error, importer.root, library=SUPPORT_MODULE)).rstrip(".")
    if any(Path(frame.filename).name == EXAMPLES_FILE for frame in traceback.extract_tb(error.__traceback__)):
        cause += f", in {examples_name}"  # They were rewritten, so a line number would mislead.
    if importer.skipped:
        path, why = next(iter(importer.skipped.items()))
        cause += f". Before that, importing {path} raised {why}"
    return cause
