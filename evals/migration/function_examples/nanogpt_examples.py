"""Sampling of karpathy/nanoGPT, past the end of its context, and its two other methods that compute."""

import torch
from model import GPT, GPTConfig


def examples():
    model = GPT(GPTConfig(block_size=8, vocab_size=30, n_layer=2, n_head=4, n_embd=32))
    yield model.generate, (torch.randint(0, 30, (2, 5)), 6), {"temperature": 0.8, "top_k": 10}
    yield model.estimate_mfu, (4, 0.5), {}
    yield model.crop_block_size, (6,), {}
