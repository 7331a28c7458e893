import torch
from model import Config, LanguageModel


def examples():
    yield LanguageModel(Config(width=128)), (torch.randint(0, 256, (1, 1024)),), {}
