"""Imported once by the process that FlyDSL's children are forked from."""

import gc

import torch

from maxagent.judge.amd import children, recording  # noqa: F401

recording.record(torch.empty_like, [torch.empty(1)])  # PyTorch imports seconds' worth of modules on first use.
gc.freeze()
