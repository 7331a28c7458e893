"""Shapes that are small enough to interpret, and whether a kernel is still the same there."""
