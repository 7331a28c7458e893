"""Holding the migrated code against what the original did.

`verification.Verifier` has a child replay each recorded case under JAX, and `comparison.compare_case` then decides
on its results. `training` does the same for the first steps of a training script.
"""
