"""Reading an examples file that the user gave."""

from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration.examples.recording import Examples
from maxagent.source_files import describe_syntax_error, parse_source, read_source


def read_examples(path: Path) -> Examples:
    """Read the file, and refuse it now if it does not parse."""
    source = read_source(path, "examples file")
    try:
        parse_source(source)
    except SyntaxError as error:
        raise InputError(f"The examples file {path} has a {describe_syntax_error(error)}. Fix that line.") from None
    return Examples(source, str(path))
