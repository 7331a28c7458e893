"""The command line: installed and run as a user runs it, or in this process, which has its imports behind it."""

import contextlib
import io
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from maxagent.cli import main

ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("maxagent")


def installed(*arguments, cwd, prefix=()):
    return subprocess.run(
        [*prefix, COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600
    )


def maxagent(*arguments, cwd):
    words, stdout, stderr = ["maxagent", *map(str, arguments)], io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(contextlib.chdir(cwd))
        stack.enter_context(contextlib.redirect_stdout(stdout))
        stack.enter_context(contextlib.redirect_stderr(stderr))
        stack.enter_context(mock.patch.multiple(sys, argv=words, stdin=io.StringIO()))
        try:
            main()
        except SystemExit as ending:
            return subprocess.CompletedProcess(words, ending.code or 0, stdout.getvalue(), stderr.getvalue())
    raise AssertionError("the command ended without a status")


def maxagent_json(*arguments, cwd, status=0, run=maxagent):
    finished = run(*arguments, "--json", cwd=cwd)
    assert finished.returncode == status, finished.stderr + finished.stdout
    return json.loads(finished.stdout)


def assert_refused(finished, *phrases):
    assert finished.returncode == 2, finished.stderr
    assert "Traceback" not in finished.stderr
    assert finished.stdout == ""
    for phrase in phrases:
        assert phrase in finished.stderr
