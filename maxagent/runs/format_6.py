"""A step of the upgrade to format 6: withdrawing the `invalid` verdicts caused by a device that could not start.

Earlier formats kept no fact that tells a machine's fault from a kernel's, so this has only the runtime's words to go
by. It runs once for a store, and never sees a verdict of this version, whose judge tells the two apart itself.
"""

import json
import re
import sqlite3

from maxagent.runs.database import read_result

_DEVICE_FAULT = re.compile(
    "|".join(
        [
            r"unable to initiali[sz]e|(failed to|could not|cannot) initiali[sz]e|initiali[sz]ation (failed|error)",
            r"unknown backend|list of known backends|no platforms that are instances",
            r"already in use|in use by|resource busy|busy or unavailable|libtpu_lockfile|/dev/(accel|vfio|kfd|nvidia)",
            r"no (visible|supported|\w+-capable) (\w+ )?devices?|no (\w+ )?devices? (found|available)|\bUNAVAILABLE: ",
            r"\bcuInit\b|\bhipInit\b|hipError(NoDevice|InvalidDevice|NotInitialized|OutOfMemory)\b",
            r"CUDA_ERROR_(NO_DEVICE|\w*UNAVAILABLE|NOT_INITIALIZED|OUT_OF_MEMORY|SYSTEM_\w+|ECC_\w+)",
            # JAX asserts that it has a back end, if it finds no NVIDIA device at all.
            r"^compile failed: AssertionError( \(kernel\.py, line \d+\))?$",
        ]
    ),
    re.IGNORECASE,
)


def withdraw_device_faults(connection: sqlite3.Connection) -> None:
    """Make those verdicts `unverified`. Each keeps its reason, and its diagnosis records what it was."""
    queries = {
        "measurements": "SELECT id, result FROM measurements",
        "candidates": "SELECT id, result FROM candidates WHERE verdict = 'invalid'",
    }
    for table, query in queries.items():
        for row_id, result_json in connection.execute(query).fetchall():
            result = read_result(result_json)
            is_from_a_device = table == "measurements" or result["evidence"] == "measured"
            if not (is_from_a_device and result["verdict"] == "invalid" and _DEVICE_FAULT.search(result["reason"])):
                continue
            diagnosis = {**result.get("diagnosis", {}), "withdrawn_verdict": "invalid"}
            withdrawn = json.dumps(result | {"verdict": "unverified", "diagnosis": diagnosis})
            connection.execute(f"UPDATE {table} SET result = ? WHERE id = ?", [withdrawn, row_id])
            if table == "candidates":
                connection.execute("UPDATE candidates SET verdict = 'unverified' WHERE id = ?", [row_id])
