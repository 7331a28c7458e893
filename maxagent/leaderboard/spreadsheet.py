"""A run's standings as CSV."""

import csv
import io
from pathlib import Path
from typing import Any

from maxagent.leaderboard.text import inert
from maxagent.local_paths import PathHider

_COLUMNS = (
    "id parent operator note verdict reason evidence time_ms time_is_lower_bound baseline_ms speedup roofline_fraction "
    "full_shape_checked decision device_verdict device_ms path basis"
).split()
_STARTS_A_FORMULA = tuple("=+-@＝＋－＠")


def as_csv(candidates: list[dict[str, Any]]) -> str:
    """It is for sharing, so it holds no local paths."""
    # The note of a kernel that was given is its file.
    given = [candidate["note"] for candidate in candidates if candidate["parent"] is None]
    hide_paths = PathHider([*given, *(candidate["path"] for candidate in candidates[:1])])
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for candidate in candidates:
        row = candidate | {"path": "/".join(Path(candidate["path"]).parts[-2:])}  # Within the runs folder.
        row |= {column: hide_paths(row[column]) for column in ("operator", "note", "reason")}
        writer.writerow(_cell(row.get(column)) for column in _COLUMNS)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet take the rest as text."""
    if not isinstance(value, str):
        return value
    text = inert(value)
    return f"'{text}" if text.lstrip().startswith(_STARTS_A_FORMULA) else text
