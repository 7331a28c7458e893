"""A small decoder-only language model with rotary positions and a gated feed-forward layer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    width: int = 48
    heads: int = 4
    depth: int = 2
    dropout: float = 0.1


def rotate(x):
    """Turn each pair of features by an angle that grows with the position."""
    length, size = x.size(-2), x.size(-1)
    angles = torch.outer(torch.arange(length).float(), 10000 ** (-torch.arange(0, size, 2).float() / size))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.heads
        self.project_in = nn.Linear(config.width, 3 * config.width, bias=False)
        self.project_out = nn.Linear(config.width, config.width)

    def forward(self, x):
        batch, length, width = x.size()
        query, key, value = self.project_in(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = rotate(query) @ rotate(key).transpose(-2, -1) * query.size(-1) ** -0.5
        # A token may not look ahead.
        scores.masked_fill_(torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1), float("-inf"))
        mixed = scores.softmax(dim=-1) @ value
        return self.project_out(mixed.transpose(1, 2).contiguous().view(batch, length, width))


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.widen = nn.Linear(config.width, 4 * config.width)
        self.narrow = nn.Linear(2 * config.width, config.width)

    def forward(self, x):
        gate, value = self.widen(x).chunk(2, dim=-1)
        return self.narrow(F.gelu(gate) * value)


class LanguageModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(config.width), kind(config), nn.Dropout(config.dropout))
            for _ in range(config.depth)
            for kind in (Attention, FeedForward)
        )
        self.norm = nn.LayerNorm(config.width)
        self.unembed = nn.Linear(config.width, config.vocabulary, bias=False)
        self.unembed.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.unembed(self.norm(x))
