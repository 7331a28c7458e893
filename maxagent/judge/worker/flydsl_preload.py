"""What the process that FlyDSL's children are forked from does first."""

import torch

from maxagent.judge.worker.entries import flydsl_assessment, flydsl_candidate, flydsl_interpretation  # noqa: F401
from maxagent.judge.worker.flydsl import recording


def prepare_for_forking() -> None:
    """Make the imports that PyTorch puts off until first use, which take seconds."""
    recording.record(torch.empty_like, [torch.empty(1)])
