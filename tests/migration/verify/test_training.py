"""The verifier of training, on a whole script."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from command import maxagent_json

from maxagent.migration.project.tree import scan
from maxagent.migration.verify import training

SCRIPT = """import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    def __init__(self):
        self.x = torch.randn(48, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], int(self.x[index, 0] > 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(x + 0.1 * torch.randn_like(x))


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    def fit(self, loader):
        for x, y in loader:
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(x), y)
            loss.backward()
            self.optimizer.step()
        return loss.item()


def main(is_parallel=False):
    torch.manual_seed(0)
    trainer = Trainer(DistributedDataParallel(Net()) if is_parallel else Net())
    loader = DataLoader(Points(), batch_size=8, shuffle=True)
    losses = [trainer.fit(loader) for _ in range(4)]
    torch.save(trainer.model, "model.pt")
    return losses, trainer.model


if __name__ == "__main__":
    main()
"""
ON_FOUR_DEVICES = """
import jax, train
train.support.save = lambda *_: None
(alone, _), (parallel, model) = train.main(), train.main(is_parallel=True)
print(max(abs(a - b) for a, b in zip(alone, parallel)) < 1e-4, model(jax.numpy.ones((8, 4))).addressable_shards[0].data.shape)
"""


def test_a_script_is_verified_and_then_trains_on_four_devices(tmp_path, monkeypatch):
    run_original, runs = training.run_original, {}

    def run_original_once(tree, command, scratch):
        """The source does not change, so `verify` may have the run that `migrate` made."""
        if command not in runs:
            run = run_original(tree, command, scratch)
            runs[command] = replace(run, folder=shutil.copytree(run.folder, tmp_path / "run", symlinks=True))
        run = runs[command]
        return replace(run, folder=shutil.copytree(run.folder, scratch / "run", symlinks=True))

    monkeypatch.setattr(training, "run_original", run_original_once)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(SCRIPT)
    result = maxagent_json("migrate", "src", "--observe", "python train.py", cwd=tmp_path)
    status, script = result["training"], tmp_path / "src_jax/train.py"
    assert (status["status"], len(status["losses"]), result["untranslated"]) == ("verified", 20, []), status
    assert any("Data loading stays on PyTorch" in note for note in result["notes"])

    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    finished = subprocess.run(
        [sys.executable, "-c", ON_FOUR_DEVICES], cwd=script.parent, env=environment, capture_output=True, text=True
    )
    assert finished.stdout == "True (2, 2)\n", finished.stderr

    script.write_text(script.read_text().replace("momentum=0.9", "momentum=0.88"))
    status = maxagent_json("verify", "src_jax", "--mesh", "none", cwd=tmp_path, status=1)["training"]
    assert status["status"] == "mismatch" and "PyTorch's is" in status["reason"]
    assert list(runs) == ["python train.py"]


@pytest.mark.parametrize("command", ["bash train.sh", "SEED=1 python -u", "python /elsewhere/train.py"])
def test_only_a_python_script_of_the_project_is_compared(tmp_path, command):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(SCRIPT)
    tree = scan(tmp_path / "src")
    status = training.compare(tree, training.run_original(tree, command, tmp_path), tmp_path / "out", tmp_path)
    assert status == training.TrainingStatus("unverified", "the command is not `python SCRIPT` or `python -m MODULE`")
