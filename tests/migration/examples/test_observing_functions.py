"""The functions that `--observe` writes down as examples."""

import re

from maxagent.migration.examples.finder import observe_command
from maxagent.migration.examples.recording import record
from maxagent.migration.project.tree import scan

LIBRARY = """
import torch

def inner(x):
    return x * 2

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 3)
    def forward(self, x):
        return inner(self.fc(x))
    @torch.no_grad()
    def generate(self, x, steps, scale=1.0, shift=0.0):
        for _ in range(steps):
            x = self(x).tanh() * scale
        return x

class Scaler:
    def __init__(self, by):
        self.by = by
    def apply(self, x):
        return x * self.by

def features(samples):
    return torch.from_numpy(samples)[:3].float()
def read(path):
    return torch.tensor(float(open(path).read()))
def export(model, path):
    torch.save(model.state_dict(), path)
def build():
    return Net()
def train(model):
    loss = model(torch.ones(3)).sum()
    loss.backward()
    return loss
def overwrite(x):
    return x.mul_(2)
def refuse(x, path):
    raise ValueError
def plain(n):
    return n + 1
"""
SCRIPT = """
import contextlib, os, tempfile
import numpy as np
from library import *

def local(x):
    return x + 1

x = Scaler(2).apply(features(np.full(40, -0.5)))
model = build()
read(os.path.abspath("data/level.txt")), train(model), overwrite(x), plain(1), local(x)
with contextlib.suppress(ValueError):
    refuse(x, "library.py")
for _ in range(3):
    model.generate(x, 50, scale=0.5)
export(model, tempfile.mkdtemp() + "/weights.pt")
while True:
    model.generate(x, 50, scale=0.5)
"""


def test_functions_that_take_or_give_tensors_become_examples_that_run(tmp_path):
    (tmp_path / "src/data").mkdir(parents=True)
    (tmp_path / "src/data/level.txt").write_text("2.5")
    (tmp_path / "src/library.py").write_text(LIBRARY)
    (tmp_path / "src/run.py").write_text(SCRIPT)
    tree = scan(tmp_path / "src")
    examples = observe_command(tree, "python run.py", tmp_path)
    assert re.findall(r"yield (.*)", examples.source.replace('load("library").', "")) == [
        "Net(), (torch.rand((3,)),), {}",
        "features, ((torch.randn((40,))).numpy().astype('float64'),), {}",
        "Scaler(2).apply, (torch.randn((3,)),), {}",
        "read, ('data/level.txt',), {}",
        "Net().generate, (torch.randn((3,)), 8), {'scale': 0.5}",
        "export, (Net(), 'weights.pt'), {}",
    ]
    recording = record(tree, examples, tmp_path / "recording")
    assert [(case.error, case.incomparable) for case in recording.cases] == [(None, None)] * 6
