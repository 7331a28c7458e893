"""`--include`, on a small library with the habits of large ones."""

import subprocess
import sys

import pytest
from command import assert_refused, maxagent, maxagent_json
from hypothesis import given
from hypothesis import strategies as st

import maxagent as package
from maxagent.migration.protocol.cuts import CUT, without_cuts
from maxagent.migration.protocol.plumbing import pointed_at_excerpts, replacement
from maxagent.migration.rewrite import rewrite_project
from maxagent.runs import Store

LIBRARY = {
    "__init__.py": "from .registry import create\nfrom . import models\nfrom .layers import *\n",
    "LICENSE": "Do as you please.\n",
    "registry.py": """
_FACTORIES = {}

def register(factory):
    _FACTORIES[factory.__name__] = factory
    return factory

def create(name, fetch=False, **options):
    if fetch:
        from .hub import download
        download(name)
    return _FACTORIES[name](**options)
""",
    "hub.py": "def download(name):\n    import yaml\n    return yaml.safe_load(name)\n",
    "layers/__init__.py": "from .blocks import Gate, Noise, Unused\n",
    "layers/common.py": "import torch\nimport torch.nn as nn\n\nSCALE = 0.5\n",
    "layers/blocks.py": '''# Copyright the zoo's authors.
"""Blocks."""
from .common import *

class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 2 * width)
        self.offset = nn.Buffer(torch.arange(width) * SCALE, persistent=False)
        self.kept = nn.Buffer(torch.rand(width))

    def forward(self, x):
        value, gate = self.linear(x).split(x.size(-1), dim=-1)  # Halves, not two sections.
        return value * gate.sigmoid() + self.offset * self.kept

    def never_called(self):
        return Unused()

class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x

class Unused(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x, x)
''',
    "models.py": """from torch import nn
from zoo.layers import (
    Gate,  # é
    Noise,
    Unused,
)
from .registry import register

class Tower(nn.Module):
    def __init__(self, width, noisy=False):
        super().__init__()
        self.gate, self.noise = Gate(width), Noise() if noisy else nn.Identity()

    def forward(self, x):
        return self.noise(self.gate(x))

@register
def tower(**options):
    return Tower(6, **options)

@register
def other():
    return Unused()
""",
}
MODEL = """import os, zoo.layers
from torch import nn
from zoo import create as make

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.gate = make("tower"), zoo.layers.Gate(6)

    def forward(self, x):
        return self.gate(self.tower(x))
"""
# The first example ends its process, which must cost nothing else.
EXAMPLES = """import os, torch
from model import Net
def examples():
    yield os.abort(), (), {}
    yield Net(), (torch.randn(2, 6),), {}
"""
USE = """
import sys
sys.modules["torch"] = sys.modules["zoo"] = None
import jax.numpy as jnp, pytest, zoo_jax
from flax import nnx
from model import Net
first, second = (Net(rngs=nnx.Rngs(3)) for _ in range(2))
assert (first(jnp.ones((1, 6))) == second(jnp.ones((1, 6)))).all()
assert set(first.gate.state_dict()) == {"kept", "linear.weight", "linear.bias"}
assert type(zoo_jax.create("tower", noisy=True).noise).__name__ == "Noise"
with pytest.raises(NotImplementedError, match="zoo.hub.download, which no example reached"):
    zoo_jax.create("tower", fetch=True)
"""


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """The tests share it, since each new PYTHONPATH would import PyTorch and JAX once more for the children."""
    folder = tmp_path_factory.mktemp("library") / "site packages"
    for path, text in LIBRARY.items():
        (file := folder / "zoo" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig" if path == "models.py" else "utf-8"))
    return folder


@pytest.fixture
def project(site_packages, tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/model.py").write_bytes(MODEL.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "examples.py").write_text(EXAMPLES)
    monkeypatch.setenv("PYTHONPATH", str(site_packages), prepend=":")
    monkeypatch.syspath_prepend(site_packages)
    return tmp_path


def test_only_what_the_model_reaches_is_migrated_and_edits_to_it_are_checked(project):
    result = maxagent_json("migrate", "src", "--examples", "examples.py", "--include", "zoo", cwd=project)
    assert {(module["file"], module["name"], module["status"]) for module in result["modules"]} == {
        ("model.py", "Net", "verified"),
        ("zoo_jax/models.py", "Tower", "verified"),
        ("zoo_jax/layers/blocks.py", "Gate", "verified"),
    }
    out = project / "src_jax"
    code = "".join(file.read_text() for file in (out / "zoo_jax").rglob("*.py"))
    assert not any(absent in code for absent in ("Unused", "never_called", "def other", "yaml", "torch", CUT))
    assert "# Copyright the zoo's authors." in code and "# Halves, not two sections." in code
    assert "Do as you please" in (out / "zoo_jax/LICENSE").read_text()
    assert "derived from zoo" in (out / "zoo_jax/ORIGIN.txt").read_text()
    assert (out / "model.py").read_bytes().startswith(b"\xef\xbb\xbfimport os\r\nimport zoo_jax as zoo\r\n")
    subprocess.run([sys.executable, "-c", USE], cwd=out, check=True)

    blocks = out / "zoo_jax/layers/blocks.py"
    blocks.write_text(blocks.read_text().replace("* SCALE", "* SCALE * 2"))
    statuses = {
        module["name"]: module["status"]
        for module in maxagent_json("verify", out, "--mesh", "none", cwd=project, status=1)["modules"]
    }
    assert statuses["Gate"] == "mismatch"
    with Store(project / "runs") as store:
        assert "* SCALE * 2" in store.migrated_files(store.migration_runs()[0])["zoo_jax/layers/blocks.py"][1]


def test_an_observed_command_may_take_its_whole_model_from_the_library(project):
    (project / "src/model.py").write_text("import torch, zoo\nzoo.create('tower', noisy=True)(torch.randn(2, 6))\n")
    arguments = "migrate", "src", "--observe", "python model.py", "--include", "zoo", "--no-verify"
    assert {module["name"] for module in maxagent_json(*arguments, cwd=project)["modules"]} == {
        "Tower",
        "Gate",
        "Noise",
    }
    assert "zoo.create('tower', noisy=True)" in (project / "src_jax/maxagent_examples.py").read_text()


@pytest.mark.parametrize(
    ("name", "phrase"), [("absent", "not installed"), ("zoo.layers", "no package's name"), ("model", "of its own")]
)
def test_a_package_that_cannot_be_included_is_refused(project, name, phrase):
    assert_refused(maxagent("migrate", "src", "--include", name, cwd=project), phrase)
    assert not (project / "src_jax").exists()


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("import timm", ["timm"]),
        ("from transformers import BertModel", ["transformers"]),
        ("from transformers import AutoTokenizer", []),
    ],
)
def test_without_the_flag_the_report_names_it(tmp_path, line, flags):
    (tmp_path / "model.py").write_text(f"{line}\n")
    result = package.migrate(tmp_path / "model.py", tmp_path / "out", runs=tmp_path / "runs")
    assert [note.rpartition("--include ")[2] for note in result.notes if "--include" in note] == [
        f"{flag}." for flag in flags
    ]


@given(st.lists(st.sampled_from(["", "", CUT, f"    {CUT}", "x = 1", "    y = 2  # why"]), max_size=12))
def test_tidying_takes_out_nothing_but_cuts_and_blank_lines(lines):
    kept = [line for line in lines if line and CUT not in line]
    assert [line for line in without_cuts("\n".join(lines)).split("\n") if line] == kept


def test_later_examples_are_pointed_at_the_excerpt():
    source = "import zoo\nimport zoology\nif True:\n    from zoo.layers import Gate\n"
    expected = "import zoo_jax as zoo\nimport zoology\nif True:\n    from zoo_jax.layers import Gate\n"
    assert pointed_at_excerpts(source, ["zoo"]) == expected


@pytest.mark.parametrize(
    ("question", "stand_in", "answer"),
    [("is_torch_available", "always", True), ("is_kernels_available", "never", False)],
)
def test_questions_about_the_installation_become_constants(question, stand_in, answer):
    module, name = replacement("transformers.utils.import_utils", question)
    assert name == stand_in
    source = f"from {module} import {name} as {question}\nanswer = {question}()\n"
    assert rewrite_project({"part.py": source}, {}).sources["part.py"].strip() == f"answer = {answer}"
