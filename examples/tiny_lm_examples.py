import torch
from model import Config, LanguageModel


def examples():
    yield LanguageModel(Config()), (torch.randint(0, 256, (2, 9)),), {}
