"""Tracing a program, and serialising and rewriting its jaxpr. This is the lowest layer of the judge's workers."""
