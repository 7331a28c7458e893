"""Placing an exception in the user's project."""

from pathlib import Path

from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.support_library import SUPPORT_MODULE


def project_error(error: BaseException, root: Path, limit: int = 500) -> RaisedError:
    """The exception, at the innermost line under `root` that is the user's own and not the support library's."""
    return RaisedError.of(error, root, limit, library=SUPPORT_MODULE)
