"""Ending a private Ray cluster whose driver was killed. Ray's agents would outlive it by a minute or more."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from maxagent.sandbox.environment import IMPORT_THIS_MAXAGENT

_START = f"{IMPORT_THIS_MAXAGENT}; from maxagent.sandbox.watchdog import watch; watch(sys.argv[1])"


@contextlib.contextmanager
def watching(home: Path) -> Iterator[None]:
    """On leaving, or when this process dies, every process that was started with `home` as its HOME is killed."""
    command, quiet = [sys.executable, "-P", "-c", _START, str(home)], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


def watch(home: str) -> None:
    sys.stdin.read()
    while remaining := [process for process in psutil.process_iter() if _has_home(process, home)]:
        for process in remaining:
            with contextlib.suppress(psutil.Error):
                process.kill()
    shutil.rmtree(home, ignore_errors=True)


def _has_home(process: psutil.Process, home: str) -> bool:
    try:
        return process.environ().get("HOME") == home
    except (psutil.Error, OSError):
        return False
