"""Rewriting PyTorch as Flax NNX, and proving the two equal."""
