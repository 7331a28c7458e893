"""Running the emitted check in MaxText's own environment."""

import json
import subprocess
from pathlib import Path

from maxagent.maxtext.emitted.check_logits import SCRIPT
from maxagent.maxtext.protocol import CheckRequest, LogitCheck, Refusal


def check_logits(request: CheckRequest) -> LogitCheck | Refusal:
    report = Path("logit_check.json").resolve()
    # -I keeps out PYTHONPATH, which leads to maxagent's libraries.
    command: list[str | Path] = [request.python, "-I", request.folder / SCRIPT, "--report", report]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if report.exists():
        return LogitCheck(**json.loads(report.read_text()))
    _, is_traceback, traceback = finished.stderr.rpartition("Traceback (most recent call last):\n")
    cause = " ".join(line for line in traceback.splitlines() if is_traceback and not line.startswith(" "))
    return Refusal(cause[:500] or f"it ended with the status {finished.returncode}")
