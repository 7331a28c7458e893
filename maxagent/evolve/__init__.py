"""max_evol: breeding kernels against the judge."""

from maxagent.evolve.job import JobResult, evolve, evolve_all, resume, resume_all
from maxagent.evolve.operators import Mutation, Operator
from maxagent.evolve.runner import EvolveResult

__all__ = ["EvolveResult", "JobResult", "Mutation", "Operator", "evolve", "evolve_all", "resume", "resume_all"]
