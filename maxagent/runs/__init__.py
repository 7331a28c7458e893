"""The SQLite store of runs and their candidates.

`store.py` is the way in. `records.py` has what it returns, and `settings.py` and `results.py` have the types of the
JSON in its columns.
"""

from maxagent.runs.calls import KEPT, Call, Usage
from maxagent.runs.database import StoreError
from maxagent.runs.records import Candidate, CheckRun, KernelRun, MigrationRun, Run, SearchRun
from maxagent.runs.results import StoredResult
from maxagent.runs.store import DEFAULT_FOLDER, Store

__all__ = [
    "DEFAULT_FOLDER",
    "KEPT",
    "Call",
    "Candidate",
    "CheckRun",
    "KernelRun",
    "MigrationRun",
    "Run",
    "SearchRun",
    "Store",
    "StoreError",
    "StoredResult",
    "Usage",
]
