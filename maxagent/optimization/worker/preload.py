"""What the process that the confined children are forked from does first. It must not start a JAX back end."""

from maxagent.judge.worker.public import warm_up
from maxagent.optimization.worker import patch_check, profiler  # noqa: F401


def prepare_for_forking() -> None:
    """Make the imports that JAX puts off until first use."""
    warm_up()
