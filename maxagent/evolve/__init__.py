"""max_evol: breeding kernels against the judge."""

from maxagent.evolve.job import EvolveResult, evolve, resume

__all__ = ["EvolveResult", "evolve", "resume"]
