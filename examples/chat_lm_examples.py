import torch
from model import build


def examples():
    sizes = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2}
    model = build(**sizes, num_attention_heads=4, num_key_value_heads=2)
    tokens, mask = torch.randint(99, (2, 7)), torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    yield model, (tokens,), {"attention_mask": mask, "labels": tokens}
