"""What the process that the judge's JAX children are forked from does first. It must not start a JAX back end."""

from maxagent.judge.worker.entries import (  # noqa: F401
    candidate,
    drafting,
    interpretation,
    on_device,
    on_gpu,
    on_tpu,
    oracle,
    reference,
)
from maxagent.judge.worker.jaxpr import jax_internals, serialisation
from maxagent.sandbox.worker.lowering import share_contexts


def prepare_for_forking() -> None:
    """Do once what each child would otherwise do again."""
    jax_internals.import_interpreters()
    serialisation.index_constants()
    share_contexts()
