"""Entries for the sandbox's tests. They run the `main` of a `job.py` that the test has written."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox


@dataclass
class Sample:
    path: Path
    values: dict[int, tuple[float, str]]


@sandbox.entry()
def run_job(request: None) -> Any:
    return importlib.import_module("job").main()


@sandbox.entry()
def echo(request: Sample) -> Sample:
    return importlib.import_module("job").main() or request
