"""Imported once by the process that the judge's children are forked from. It must not start a JAX back end."""

import gc

from maxagent.judge.tracing import candidate, interpretation, on_device, on_gpu, on_tpu, reference, truth  # noqa: F401
from maxagent.judge.tracing.jax_internals import warm_up

warm_up()
gc.freeze()  # Or each child's collector walks, and so copies, all that was imported.
