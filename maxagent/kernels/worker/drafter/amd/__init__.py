"""Drafts for AMD GPUs, in FlyDSL. There is no plain JAX around their kernels, so those must cover the whole graph.

1. `planning` grows a region (`regions`) around each product and each reduction, and then around whatever is left.
   Before that, `lowering` spells a few operations with others.
2. `layouts` says which operations between kernels are only views.
3. `kernel_writer` writes each kernel's arithmetic (`arithmetic`) and knobs (`knobs`), and `edges` what it may skip.
4. `file` writes the launcher, and copies in the `parts`, which hold the kernels' loops.
"""

from maxagent.kernels.worker.drafter.amd.file import draft_flydsl

__all__ = ["draft_flydsl"]
