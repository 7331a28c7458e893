"""Confined child processes, and a Ray pool that schedules them. Knows nothing of kernels or models."""

from maxagent.errors import Outage
from maxagent.sandbox.confinement import missing_protections
from maxagent.sandbox.entries import Entry, entry
from maxagent.sandbox.environment import import_roots
from maxagent.sandbox.job import Job, Limits, Outcome
from maxagent.sandbox.pool import Node, Pool, TaskLost, usable_cpus
from maxagent.sandbox.scratch import remove_abandoned_scratch, scratch_folder
from maxagent.sandbox.supervisor import require_confinement, run

__all__ = [
    "Entry",
    "Job",
    "Limits",
    "Node",
    "Outage",
    "Outcome",
    "Pool",
    "TaskLost",
    "entry",
    "import_roots",
    "missing_protections",
    "remove_abandoned_scratch",
    "require_confinement",
    "run",
    "scratch_folder",
    "usable_cpus",
]
