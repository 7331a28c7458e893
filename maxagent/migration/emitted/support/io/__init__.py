"""Input and output: saving and loading checkpoints, and PyTorch's data loaders."""
