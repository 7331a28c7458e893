"""Saying why a model did not run, in terms of the user's own files."""

import functools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from maxagent.errors import InputError
from maxagent.migration import EXAMPLES_FILE, SUPPORT_MODULE
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.worker.public import ProjectImporter
from maxagent.optimization.protocol.replies import SubjectRefused
from maxagent.optimization.protocol.requests import ModelSubject, SubjectRequest
from maxagent.sandbox.child import is_out_of_memory
from maxagent.source_files import describe_syntax_error, parse_source, read_source

_Request = TypeVar("_Request", bound=SubjectRequest)
_Reply = TypeVar("_Reply")


def explains_failure(function: Callable[[_Request], _Reply]) -> Callable[[_Request], _Reply | SubjectRefused]:
    """Make a function that imports a subject answer with `SubjectRefused` when the user's code raises."""

    @functools.wraps(function)
    def run(request: _Request) -> _Reply | SubjectRefused:
        try:
            return function(request)
        except InputError as error:
            return SubjectRefused(str(error))
        except Exception as error:
            model = request.subject
            importer = next((finder for finder in sys.meta_path if isinstance(finder, ProjectImporter)), None)
            if importer is None or not isinstance(model, ModelSubject) or is_out_of_memory(error):
                raise
            cause = _syntax_error_behind(error, importer.root) or _describe(error, importer, model.examples_name)
            return SubjectRefused(f"{model.name} does not run: {cause}. Fix that and run again.")

    return run


def _syntax_error_behind(error: Exception, root: Path) -> str | None:
    """A syntax error does not name its file here, so look for the file that gives the same one."""
    if not isinstance(error, SyntaxError):
        return None
    for file in sorted(root.rglob("*.py")):
        try:
            parse_source(read_source(file))
        except SyntaxError as found:
            if (found.msg, found.lineno) == (error.args[0], error.lineno):
                return f"{file.relative_to(root)} has a {describe_syntax_error(found)}"
    return None


def _describe(error: Exception, importer: ProjectImporter, examples_name: str) -> str:
    cause = str(RaisedError.of(error, importer.root, library=SUPPORT_MODULE)).rstrip(".")
    if any(Path(frame.filename).name == EXAMPLES_FILE for frame in traceback.extract_tb(error.__traceback__)):
        cause += f", in {examples_name}"  # They were rewritten, so a line number would mislead.
    if importer.skipped:
        path, import_error = next(iter(importer.skipped.items()))
        cause += f". Before that, importing {path} raised {import_error}"
    return cause
