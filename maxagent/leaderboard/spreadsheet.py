"""A run's standings as CSV."""

import csv
import io
from pathlib import Path
from typing import Any

from maxagent.leaderboard.escaping import without_controls
from maxagent.local_paths import PathHider

_COLUMNS = (
    "id parent operator note verdict reason evidence time_ms time_is_lower_bound baseline_ms speedup roofline_fraction "
    "full_shape_checked decision device_verdict device_ms path basis"
).split()
_STARTS_A_FORMULA = tuple("=+-@＝＋－＠")


def as_csv(candidates: list[dict[str, Any]]) -> str:
    """The `candidates` of a `Leaderboard`'s JSON as CSV. It is for sharing, so it holds no local paths."""
    # The note of a kernel that was given is its file.
    given = [candidate["note"] for candidate in candidates if candidate["parent"] is None]
    in_the_runs_folder = [candidate["path"] for candidate in candidates[:1]]
    hide_paths = PathHider([*given, *in_the_runs_folder])
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for candidate in candidates:
        row = candidate | {"path": "/".join(Path(candidate["path"]).parts[-2:])}  # Within the runs folder.
        row |= {column: hide_paths(row[column]) for column in ("operator", "note", "reason")}
        writer.writerow(_cell(row.get(column)) for column in _COLUMNS)
    return text.getvalue()


def encode_csv(text: str) -> bytes:
    """CSV as a file's bytes, with the byte-order mark that tells Excel that it is UTF-8."""
    return text.encode("utf-8-sig")


def _cell(value: Any) -> Any:
    """A value that no spreadsheet takes for a formula. A leading apostrophe makes it take the rest as text."""
    if not isinstance(value, str):
        return value
    text = without_controls(value)
    return f"'{text}" if text.lstrip().startswith(_STARTS_A_FORMULA) else text
