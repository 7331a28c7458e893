"""The step to format 6 that withdraws the `invalid` verdicts which a device that could not start had caused."""

import json
import re
import sqlite3

from maxagent.runs.database import read_result

# Earlier formats kept no fact that tells a machine's fault from a kernel's, so only the runtime's words are left.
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


def withdraw_verdicts(connection: sqlite3.Connection) -> None:
    """They become `unverified`. Each keeps its reason, and its diagnosis records what it was."""
    queries = {
        "measurements": "SELECT id, result FROM measurements",
        "candidates": "SELECT id, result FROM candidates WHERE verdict = 'invalid'",
    }
    for table, query in queries.items():
        for name, text in connection.execute(query).fetchall():
            result = read_result(text)
            is_from_a_device = table == "measurements" or result["evidence"] == "measured"
            if not (is_from_a_device and result["verdict"] == "invalid" and _DEVICE_FAULT.search(result["reason"])):
                continue
            diagnosis = {**result.get("diagnosis", {}), "withdrawn_verdict": "invalid"}
            withdrawn = json.dumps(result | {"verdict": "unverified", "diagnosis": diagnosis})
            connection.execute(f"UPDATE {table} SET result = ? WHERE id = ?", [withdrawn, name])
            if table == "candidates":
                connection.execute("UPDATE candidates SET verdict = 'unverified' WHERE id = ?", [name])
