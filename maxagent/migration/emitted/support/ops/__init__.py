"""Functions on arrays, for the cases in which PyTorch and `jax.numpy` disagree."""
