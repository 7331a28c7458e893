"""Confined child processes, and a Ray pool that schedules them. Knows nothing of kernels or models."""

from maxagent.sandbox.confinement import missing_protections
from maxagent.sandbox.job import Job, Limits, Outcome
from maxagent.sandbox.pool import Pool, usable_cpus
from maxagent.sandbox.supervisor import require_confinement, run, scratch_folder

__all__ = [
    "Job",
    "Limits",
    "Outcome",
    "Pool",
    "missing_protections",
    "require_confinement",
    "run",
    "scratch_folder",
    "usable_cpus",
]
