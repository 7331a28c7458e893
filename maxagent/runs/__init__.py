"""The SQLite store of runs and their candidates."""

from maxagent.runs.calls import KEPT, Call, Usage
from maxagent.runs.database import StoreError
from maxagent.runs.records import Candidate, Run
from maxagent.runs.store import DEFAULT_FOLDER, Store

__all__ = ["DEFAULT_FOLDER", "KEPT", "Call", "Candidate", "Run", "Store", "StoreError", "Usage"]
