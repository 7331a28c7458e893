"""Imported once by the process that these children are forked from. It must not start a JAX back end."""

import gc

from maxagent.judge.worker.jaxpr.jax_internals import warm_up
from maxagent.optimization.worker import (
    comparison,  # noqa: F401
    profiler,  # noqa: F401
)

warm_up()
gc.freeze()
