"""Drafts for NVIDIA's Hopper GPUs, in Pallas's Mosaic GPU. Their templates are `templates/gpu_*`.

The kernels follow JAX's own: TMA copies fill a ring of swizzled tiles in shared memory, and `wgmma` empties it.
"""
