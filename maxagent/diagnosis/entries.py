"""The doctor's calls into the sandbox. They carry nothing either way: what counts is whether the child survives."""

from maxagent import sandbox


@sandbox.entry()
def start_jax(request: None) -> None:
    from maxagent.diagnosis.worker import start_jax

    start_jax.start()


@sandbox.entry()
def start_flax(request: None) -> None:
    from maxagent.diagnosis.worker import start_flax

    start_flax.start()


@sandbox.entry()
def start_torch(request: None) -> None:
    from maxagent.diagnosis.worker import start_torch

    start_torch.start()
