"""Tracing a program, and serialising and rewriting its jaxpr."""
