"""The installed command, run as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("maxagent")


def maxagent(*arguments, cwd, prefix=()):
    return subprocess.run(
        [*prefix, COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600
    )


def maxagent_json(*arguments, cwd, status=0):
    finished = maxagent(*arguments, "--json", cwd=cwd)
    assert finished.returncode == status, finished.stderr + finished.stdout
    return json.loads(finished.stdout)


def assert_refused(finished, *phrases):
    assert finished.returncode == 2, finished.stderr
    assert "Traceback" not in finished.stderr
    assert finished.stdout == ""
    for phrase in phrases:
        assert phrase in finished.stderr
