"""The children that run the original, under PyTorch."""
