"""Calls by name, for the callers that have no typed entry yet."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxagent.sandbox import supervisor
from maxagent.sandbox.entries import Entry, find
from maxagent.sandbox.job import Job, Limits


@dataclass(frozen=True)
class NamedJob:
    entry: str
    arguments: Mapping[str, Any]
    scratch: Path
    readable: tuple[Path, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    preload: tuple[str, ...] = ()
    drives_device: bool = False


def call(request: tuple[str, Any]) -> Any:
    return find(request[0])(**request[1])


_call = call
call = Entry(_call)  # type: ignore[assignment]


def __getattr__(name: str) -> Any:
    if not name.startswith("maxagent."):
        raise AttributeError(name)

    def preload() -> None:
        for module in name.split(","):
            importlib.import_module(module)

    preload.__name__ = name
    return preload


def run_named(job: NamedJob) -> Any:
    entry = Entry(_call, __getattr__(",".join(job.preload)) if job.preload else None)
    place = Job(job.scratch, job.readable, job.environment, job.limits, job.drives_device)
    return supervisor.run(entry, (job.entry, job.arguments), place)
