"""Tracing, compiling and running JAX programs. It runs only in the sandbox's children."""
