"""Breeding kernels against the judge.

Start reading at `job.evolve`. It stores a run, and `runner` takes that run to its end: `search` loops between
`breeding`, which chooses the next candidate, and `evaluation`, which has it judged, and `confirmation` then checks the
winner again. The ways to change a kernel are in `mutations`, and `shapes` takes winners to other sizes.
"""

from maxagent.evolve.assistance import Assistant
from maxagent.evolve.breeding import Offspring
from maxagent.evolve.budget import parse_duration
from maxagent.evolve.job import JobResult, add_runs, evolve, evolve_all, resume, resume_all, settings_of
from maxagent.evolve.mutations import Mutation, Operator
from maxagent.evolve.plan import Plan
from maxagent.evolve.runner import EvolveResult, Runner, stopping_at_a_full_disk
from maxagent.evolve.shapes.checking import CheckedRange, check_range

__all__ = [
    "Assistant",
    "CheckedRange",
    "EvolveResult",
    "JobResult",
    "Mutation",
    "Offspring",
    "Operator",
    "Plan",
    "Runner",
    "add_runs",
    "check_range",
    "evolve",
    "evolve_all",
    "parse_duration",
    "resume",
    "resume_all",
    "settings_of",
    "stopping_at_a_full_disk",
]
