"""Imported once by the process that the verifier's JAX children are forked from. It must not start a back end."""

import gc

from maxagent.migration.worker.jax import replay  # noqa: F401

gc.freeze()
