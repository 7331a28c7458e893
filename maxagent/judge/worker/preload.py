"""Imported once by the process that the judge's children are forked from. It must not start a JAX back end."""

import gc

from maxagent.judge.worker.entries import (
    candidate,  # noqa: F401
    interpretation,  # noqa: F401
    on_device,  # noqa: F401
    on_gpu,  # noqa: F401
    on_tpu,  # noqa: F401
    oracle,  # noqa: F401
    reference,  # noqa: F401
)
from maxagent.judge.worker.jaxpr.jax_internals import warm_up

warm_up()
gc.freeze()  # Or each child's collector walks, and so copies, all that was imported.
