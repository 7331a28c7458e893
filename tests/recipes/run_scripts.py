"""Run each command of a JSON list in this one process, since importing Tunix is slow, and print how each ended."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

sys.modules["torch"] = sys.modules["maxagent"] = None
endings = []
for command in json.load(sys.stdin):
    sys.argv, sys.path[0] = command, str(Path(command[0]).parent)
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()):
        try:
            runpy.run_path(command[0], run_name="__main__")
            status = 0
        except SystemExit as ending:
            status = ending.code
    endings.append([status, errors.getvalue()])
print(json.dumps(endings))
