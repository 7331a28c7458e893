"""Shapes that are small enough to interpret, and whether a kernel is still the same there.

`dimensions` finds what can shrink in a workload, once. For each candidate, `reduced_shapes` then shrinks those
dimensions for as long as `equivalence` finds the kernel unchanged.
"""
