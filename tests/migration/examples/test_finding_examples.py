"""Examples that are inferred from the source, or recorded from a command."""

import re
import shutil
import subprocess
import sys
import types

from command import assert_refused, maxagent, maxagent_json

from maxagent import html_report
from maxagent.migration.repair.splicing import CREDIT
from maxagent.migration.worker.discovery import guesses
from maxagent.runs import Store

NET = """
import torch
from dataclasses import dataclass
from torch import nn
import a_package_that_is_not_installed

@dataclass
class Config:
    vocab_size: int = 10**9
    width: int = 4096

class Tagger(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.width)
    def forward(self, tokens):
        return self.embed(tokens)

class Stages(nn.Module):
    def __init__(self, depth, *, in_channels):
        super().__init__()
        self.convs = nn.Sequential(*(nn.Conv2d(in_channels, in_channels, 1) for count in depth))
    def forward(self, x):
        return self.convs(x)

raise SystemExit("a job that runs at import")
"""
PROBLEM = """
import torch
class Model(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.large = torch.nn.Linear(size, 1100)
    def forward(self, x, y):
        return self.large(x) * y
def get_inputs():
    return [torch.randn(3, 1000), 2.0]
def get_init_inputs():
    return [1000]
"""
SCRIPT = """
import argparse, functools, torch
class Odd(torch.nn.Module):
    def __init__(self, options, norm):
        super().__init__()
        self.norm = norm(options.secret)
    def forward(self, x, scale):
        return self.norm(x) * scale["by"]
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--secret", type=int)
    model = Odd(parser.parse_args(), functools.partial(torch.nn.LayerNorm, eps=0.5))
    open("checkpoint.txt", "w").write("saved")
    while True:
        model(torch.randn(5, 13), scale={"by": 2})
"""
# Without torch or maxagent. Each folder gets a fork, so that JAX is imported only once.
PARITY_TESTS_IN_EACH = """
import os, sys
sys.modules["torch"] = sys.modules["maxagent"] = None
import flax.nnx, pytest
for folder in sys.argv[1:]:
    if os.fork() == 0:
        os.chdir(folder)
        sys.exit(pytest.main(["-q", "--tb=no", "parity_tests"]))
    os.wait()
"""


def statuses(result):
    return {module["name"]: module["status"] for module in result["modules"]}


def test_examples_are_inferred_and_leave_tests_that_notice_an_edit(tmp_path):
    (tmp_path / "src/my-models").mkdir(parents=True)
    (tmp_path / "src/net.py").write_text(NET)
    (tmp_path / "src/my-models/1_problem.py").write_text(PROBLEM)
    result = maxagent_json("migrate", "src", cwd=tmp_path)
    assert statuses(result) == dict.fromkeys(["Tagger", "Stages", "Model"], "verified")
    out = tmp_path / "src_jax"
    assert "get_inputs()" in (out / "maxagent_examples.py").read_text()
    assert sum(file.stat().st_size for file in (out / "parity_tests").iterdir()) < 100_000  # The weights are 4 MB.

    shutil.copytree(out, tmp_path / "unedited")
    edited = out / "my-models/1_problem.py"
    edited.write_text(edited.read_text().replace("* y", "* y * 1.01"))
    command = [sys.executable, "-c", PARITY_TESTS_IN_EACH, "unedited", "src_jax"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"1 (passed|failed)", printed) == ["passed", "failed"]

    # `verify` takes the examples as they are now, and needs only the one that shows the edit.
    examples = (out / "maxagent_examples.py").read_text()
    (out / "maxagent_examples.py").write_text(re.sub(r'    yield load\("net"\).*\n', "", examples))
    credit = f"    # {CREDIT.format(model='small')}\n    def __call__"
    edited.write_text("import helper\n" + edited.read_text().replace("    def __call__", credit))
    (out / "helper.py").write_text("SCALE = 2\n")
    assert statuses(maxagent_json("verify", out, "--mesh", "none", cwd=tmp_path, status=1))["Model"] == "mismatch"
    assert "1.01" in edited.read_text()
    with Store(tmp_path / "runs") as store:
        checked, migrated = store.migration_runs()
        code = store.migrated_files(checked)
    assert set(code) == {"helper.py", "my-models/1_problem.py", "net.py"}
    assert code["my-models/1_problem.py"] == (PROBLEM, edited.read_text())
    assert [repair["function"] for repair in checked.result["repairs"]] == ["Model.__call__"]
    assert f"The current run is {checked.id}" in html_report(migrated.id, runs=store.folder)


def test_examples_are_recorded_from_an_endless_script(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(SCRIPT)
    result = maxagent_json("migrate", "src", "--observe", "python src/train.py --secret 13", cwd=tmp_path)
    assert statuses(result) == {"Odd": "verified"}
    assert "secret=13" in (tmp_path / "src_jax/maxagent_examples.py").read_text()
    assert [path.name for path in (tmp_path / "src").iterdir()] == ["train.py"]
    assert_refused(
        maxagent("migrate", "src", "--observe", "python train.py --wrong", cwd=tmp_path), "unrecognized arguments"
    )


def test_a_layer_whose_kernel_size_is_one_number_does_not_end_the_search():
    layer = types.SimpleNamespace(in_channels=5, kernel_size=3)
    assert next(guesses.first_inputs([layer])) == "torch.randn(2, 5, 32, 32)"
