"""Reading Python files as people save them."""

import ast
import importlib.util
import os
import warnings
from pathlib import Path

from maxagent.errors import InputError

MAX_SOURCE_BYTES = 2 * 2**20


def read_source(path: Path, role: str = "file") -> str:
    """The text of a Python file, with its declared encoding honoured and newlines made `\\n`."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        problem = "is not a file" if os.path.lexists(path) else "does not exist"
        raise InputError(f"The {role} {path} {problem}. Check the path.")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise InputError(f"The {role} {path} is over the limit of {MAX_SOURCE_BYTES >> 20} MiB. Split it up.")
    try:
        return importlib.util.decode_source(path.read_bytes())
    except OSError as error:
        raise InputError(f"The {role} {path} cannot be read: {error.strerror}. Check its permissions.") from None
    except (SyntaxError, UnicodeDecodeError, LookupError):
        raise InputError(f"The {role} {path} is not in an encoding that Python reads. Save it as UTF-8.") from None


def parse_source(source: str) -> ast.Module:
    """Parse without the warnings that old code earns. Every way of failing is a `SyntaxError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "the code is nested too deeply") from None


def describe_syntax_error(error: SyntaxError) -> str:
    return f"syntax error on line {error.lineno}: {error.msg}" if error.lineno else f"syntax error: {error.msg}"
