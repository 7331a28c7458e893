"""Imported once by the process that FlyDSL's children are forked from."""

import gc

import torch

from maxagent.judge.worker.entries import flydsl_programs  # noqa: F401
from maxagent.judge.worker.flydsl import recording

recording.record(torch.empty_like, [torch.empty(1)])  # PyTorch imports seconds' worth of modules on first use.
gc.freeze()
