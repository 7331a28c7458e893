"""The child that starts PyTorch."""

import torch


def start() -> None:
    torch.get_num_threads()  # This sets up its pool of threads.
