"""A Jupyter notebook's code as one script, which is migrated like any other and then dealt back into its cells."""

import json
import re
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.source_files import parse_source, read_source

SUFFIX = ".ipynb"
MAX_NOTEBOOK_BYTES = 64 * 2**20  # Most of a notebook is its outputs.

_CELL_START = re.compile(r"^[ \t]*# %% cell (\d+)\n", re.MULTILINE)
_MAGIC = re.compile(r"^([ \t]*)([%!].*)", re.MULTILINE)
_HIDDEN_MAGIC = re.compile(r"pass  # IPython: ")
_HIDDEN_LINE = re.compile(r"^# IPython:: ?", re.MULTILINE)
_OTHER_CELL_MAGIC = re.compile(r"\s*%%(?!(time|timeit|capture|prun)\b)")


def read_code(file: Path) -> str:
    """The Python in a source file or a notebook. Raises `InputError` if it cannot be read."""
    if file.suffix != SUFFIX:
        return read_source(file)
    try:
        if file.stat().st_size > MAX_NOTEBOOK_BYTES:
            raise ValueError(f"it is over the limit of {MAX_NOTEBOOK_BYTES >> 20} MiB")
        return script_of(file.read_bytes())
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"The file {file} is no notebook that can be read ({error}). Save it again.") from None


def script_of(notebook: bytes) -> str:
    """The code cells, each under a comment with its number. What is not Python is hidden in comments."""
    cells = _code_cells(json.loads(notebook))
    return "".join(f"# %% cell {number}\n{_as_python(_text_of(cell))}\n" for number, cell in cells.items())


def with_script(notebook: bytes, script: str) -> bytes:
    """The notebook with the cells of `script`, and without outputs, which were those of the earlier code."""
    content = json.loads(notebook)
    head, *parts = _CELL_START.split(script)
    texts = {int(number): text for number, text in zip(parts[::2], parts[1::2], strict=True)}
    for number, cell in _code_cells(content).items():
        text, head = head + texts.get(number, ""), ""
        text = _HIDDEN_LINE.sub("", _HIDDEN_MAGIC.sub("", text)).strip("\n")
        cell.update(source=re.findall(r".*\n|.+", text), outputs=[], execution_count=None)
    return (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode()


def _code_cells(content: Any) -> dict[int, dict[str, Any]]:
    return {number: cell for number, cell in enumerate(content["cells"], 1) if cell["cell_type"] == "code"}


def _text_of(cell: dict[str, Any]) -> str:
    return "".join(cell["source"]).replace("\r\n", "\n")


def _as_python(text: str) -> str:
    # A line of Python may start with `%` or `!=` too, so magics are hidden only in a cell that needs it.
    for candidate in () if _OTHER_CELL_MAGIC.match(text) else (text, _MAGIC.sub(r"\1pass  # IPython: \2", text)):
        try:
            parse_source(candidate)
        except SyntaxError:
            continue
        return candidate
    return "\n".join(f"# IPython:: {line}" for line in text.split("\n"))
