"""Judging FlyDSL kernels for AMD's GPUs, with or without a GPU.

1. `recording` runs a kernel file on empty tensors, and keeps what it allocates and launches.
2. `compiled` takes that through FlyDSL's own compiler, which only `internals` touches, to plain data (`ir`).
3. `interpreter` runs it, to check its outputs and find races. `footprint` cuts a large kernel down to its stores first.
4. `survey` sums up a run of a sample of its workgroups. `judge/cost_model/amd` estimates its time from such a run.

`errors` turns what goes wrong in any of these into a verdict.
"""
