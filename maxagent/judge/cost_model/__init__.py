"""Estimates of time that are plain arithmetic, and need neither JAX nor FlyDSL."""
