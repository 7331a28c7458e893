"""PyTorch modules with an example of each. The rules fail on all but `SmallestFew`, which must stay verified."""

import torch
from torch import nn


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.i0e(x) + torch.special.i1e(x)


class ThroughAView(nn.Module):
    def forward(self, x):
        y = x * 2
        first = y[:, 0]
        first += y[:, 1]
        return y


class SmallestFew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        # The third smallest of each row is the threshold.
        scores = self.linear(x)
        return scores - torch.kthvalue(scores, 3, dim=-1, keepdim=True).values


class LaplaceLoss(nn.Module):
    def forward(self, x):
        return -torch.distributions.Laplace(x[:, :1], x[:, 1:2].abs() + 1).log_prob(x).mean(-1)


class Area(nn.Module):
    def forward(self, x):
        return torch.cumulative_trapezoid(x.tanh(), dx=0.5)


class Decay(nn.Module):
    def forward(self, x):
        return torch.linalg.vander(x[0].sigmoid(), N=4).T @ torch.logcumsumexp(x, 0).T


def examples():
    for module in (Bessel(), ThroughAView(), SmallestFew(7), LaplaceLoss(), Area(), Decay()):
        yield module, (torch.randn(3, 7),), {}
