"""Imported once by the process that these children are forked from. It must not start a JAX back end."""

import gc

from maxagent.judge.tracing.jax_internals import warm_up
from maxagent.optimization.inside import comparison, profiler  # noqa: F401

warm_up()
gc.freeze()
