"""What the process that the judge's JAX children are forked from does first. It must not start a JAX back end."""

from maxagent.judge.worker.entries import (  # noqa: F401
    candidate,
    interpretation,
    on_device,
    on_gpu,
    on_tpu,
    oracle,
    reference,
)
from maxagent.judge.worker.jaxpr.jax_internals import warm_up


def prepare_for_forking() -> None:
    """Make the imports that JAX puts off until first use."""
    warm_up()
