"""The libcst rewriter, from PyTorch source to Flax NNX source."""
