"""Kernels for convolutions. Each grid step holds one sample in VMEM, so norms can follow in the same kernel.

`reading` finds what a convolution computes, and `region` what can follow it. `kernel` puts a call in the region's
place, `planning` decides which calls are made, and `writer` writes their text, which calls `runtime`.
"""
