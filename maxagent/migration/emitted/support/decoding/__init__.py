"""Loops that call a model on a growing sequence, without a compilation for every length."""
