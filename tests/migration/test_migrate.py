"""Whole migrations, through the sandbox."""

import shutil
import subprocess
import sys

import pytest
from command import ROOT, assert_refused, maxagent, maxagent_json

import maxagent as package
from maxagent.atomic_files import write_files
from maxagent.migration.examples.recording import Examples, record
from maxagent.migration.project.tree import scan
from maxagent.migration.translation import translate
from maxagent.migration.verify.verification import Verifier

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["maxagent"] = None
import numpy as np
from flax import nnx
from model import Config, LanguageModel
from nnx_support import load_state_dict
model = LanguageModel(Config()).eval()
load_state_dict(model, "../weights.safetensors")
np.save("../actual.npy", nnx.jit(lambda model, tokens: model(tokens))(model, np.arange(21).reshape(3, 7)))
"""
WITH_TORCH = """
import numpy as np, torch
from safetensors.torch import save_model
from model import Config, LanguageModel
model = LanguageModel(Config()).eval()
save_model(model, "../weights.safetensors")
np.save("../expected.npy", model(torch.arange(21).reshape(3, 7)).detach().numpy())
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_example_migrates_and_runs_without_torch(tmp_path):
    import numpy as np

    source = shutil.copytree(ROOT / "examples/tiny_lm", tmp_path / "my model", ignore=shutil.ignore_patterns("__*"))
    model = source / "model.py"
    model.write_bytes(model.read_text().replace("    ", "\t").replace("\n", "\r\n").encode("utf-8-sig"))
    before = contents(source)
    result = maxagent_json("migrate", ".", "--examples", ROOT / "examples/tiny_lm_examples.py", cwd=source)
    assert contents(source) == before
    out = tmp_path / "my model_jax"
    assert (result["out"], result["support"]) == (str(out), "nnx_support")
    assert [(module["file"], module["status"]) for module in result["modules"]] == [("model.py", "verified")] * 3
    assert b"\t\t# A token may not look ahead.\r\n" in (out / "model.py").read_bytes()

    subprocess.run([sys.executable, "-c", WITH_TORCH], cwd=source, check=True)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=out, check=True)
    expected = np.load(tmp_path / "expected.npy")
    np.testing.assert_allclose(np.load(tmp_path / "actual.npy"), expected, atol=1e-4 * abs(expected).max())


def module_source(name, constructor, forward):
    return (
        f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n        {constructor}\n"
        f"    def forward(self, x):\n        {forward}\n"
    )


def project(folder, modules, examples):
    (folder / "src").mkdir()
    text = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
    (folder / "src/net.py").write_text(
        text + "".join(module_source(name, *parts[:2]) for name, parts in modules.items())
    )
    lines = "".join(f"    yield {name}(), (torch.rand(5, 12),), {{}}\n" for name in examples)
    (folder / "examples.py").write_text(f"import torch\nfrom net import *\ndef examples():\n{lines}")


# The constructor, the forward pass, the fault to plant in the migrated code, and what the parity must mention.
FAULTS = {
    "Gelu": ("pass", "return F.gelu(x)", "approximate=False", "approximate=True", "in eval mode"),
    "Epsilon": ("self.n = nn.LayerNorm(12, 1e-3)", "return self.n(x)", "1e-3", "1e-5", "submodule n: output differs"),
    "Axis": ("pass", "return x - x.mean(1, keepdim=True)", "mean(axis=1", "mean(axis=0", "output differs"),
    "Scale": ("self.g = nn.Parameter(torch.ones(12))", "return x * self.g", "x * self.g[...]", "x", "output differs"),
    "Sign": ("pass", "return x.abs()", "support.absolute(x)", "x", "fresh inputs"),
    "Batch": ("pass", "return x.sum(0) / len(x)", "len(x)", "5", "another batch size"),
    "Gradient": ("pass", "return x * x.detach()", "jax.lax.stop_gradient(x)", "x", "gradient of input 0"),
    "Momentum": ("self.n = nn.BatchNorm1d(12, momentum=0.25)", "return self.n(x)", "0.25", "0.75", "n.running_mean"),
    "Rate": ("self.d = nn.Dropout(0.375)", "return self.d(x)", "0.375", "0.5", "in train mode"),
    "Fresh": ("self.w = nn.Parameter(torch.randn(12, 12) * 0.125)", "return x @ self.w", "0.125", "1.0", "a fresh w"),
    "Keys": ("self.kept = nn.Linear(12, 2)", "return self.kept(x)", "self.kept", "self.lost", "lost.weight is missing"),
    "Masks": (
        "self.a = nn.Dropout(0.6); self.b = nn.Dropout(0.6)",
        "return self.a(x) + self.b(x)",
        "0.6, rngs=rngs",
        "0.6, rngs=nnx.Rngs(0)",
        "same random stream",
    ),
}


def test_planted_faults_are_caught(tmp_path):
    project(tmp_path, FAULTS, FAULTS)
    tree, examples = scan(tmp_path / "src"), Examples((tmp_path / "examples.py").read_text(), "examples.py")
    recording = record(tree, examples, tmp_path / "recording")
    translation = translate(tree, examples, recording)
    code = translation.files["net.py"].decode()
    for _, _, old, new, _ in FAULTS.values():
        assert old in code
        code = code.replace(old, new)
    write_files(tmp_path / "out", {**translation.files, "net.py": code.encode()})
    case_results = Verifier(tree, tmp_path / "out", examples, translation.jax_examples, tmp_path).verify(recording)
    assert len(case_results) == len(FAULTS)
    for result in case_results:
        assert result.parity.status == "mismatch", result.case.name
        assert FAULTS[result.case.name][-1] in result.parity.reason


def test_each_module_gets_its_own_status(tmp_path):
    modules = {
        "Sound": ("self.a = nn.Linear(12, 12)", "return self.a(x) + torch.randn_like(x)"),
        "Exotic": ("pass", "return torch.special.airy_ai(x)"),
        "Outer": ("self.parts = nn.Sequential(Exotic(), Sound())", "return self.parts(x)"),
        "Unbuildable": ("self.a = nn.FractionalMaxPool2d(2, 1)", "return x"),
        "Aliased": ("pass", "y = x * 1; column = y[:, 0]; column += 1; return y + column.sum() * 0"),
        "Masked": ("pass", "return x[x > 0.5]"),
        "Unused": ("pass", "return x"),
        "Closure": ("self.a = a = nn.Linear(12, 3); self.f = lambda x: a(x)", "return self.f(x)"),
        "Packed": (
            "self.a = nn.GRU(3, 2)",
            "return self.a(nn.utils.rnn.pack_padded_sequence(x.view(5, 4, 3), [4, 4, 2, 1]))",
        ),
    }
    project(tmp_path, modules, ["Unbuildable", "Outer", "Aliased", "Masked", "Closure", "Packed"])
    result = maxagent_json("migrate", "src/net.py", "-o", "out", "--examples", "examples.py", cwd=tmp_path, status=1)
    found = {module["name"]: module for module in result["modules"]}
    assert [module["status"] for module in found.values()] == [
        *("verified", "unsupported", "unsupported", "unsupported", "verified", "verified", "unverified", "verified"),
        "verified",
    ]
    assert "torch.special.airy_ai" in found["Exotic"]["reason"]
    assert (found["Sound"]["jittable"], found["Masked"]["jittable"]) == (True, False)
    assert result["unrun_lines"] == {"net.py": [42, 43, 45]}
    assert "| net.py | Aliased | verified |" in (tmp_path / "out/MIGRATION.md").read_text()


def test_examples_that_fail_under_pytorch_are_bad_input(tmp_path):
    project(tmp_path, {"Net": ("self.a = nn.Linear(3, 3)", "return self.a(x)")}, ["Net"])
    assert_refused(
        maxagent("migrate", "src", "--examples", "examples.py", cwd=tmp_path), "example 1 (Net)", "net.py, line 9"
    )
    assert not (tmp_path / "src_jax").exists()


def test_the_tree_is_mirrored_and_edits_are_not_overwritten(tmp_path):
    files = {
        "a.py": "# coding: latin-1\nimport torch\nÉ = torch.ones(1)\n",
        "old.py": "",
        "sub/bad.py": "def (",
        "notes.txt": "hello",
    }
    files |= {"env/pyvenv.cfg": "", "env/x.py": "", "data/set.csv": "1", "deep.py": "x = 1" + " + 1" * 300}
    for path, text in files.items():
        (tmp_path / "src" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / path).write_bytes(text.encode("latin-1"))
    (tmp_path / "outside.py").write_text("")
    (tmp_path / "src/link.py").symlink_to(tmp_path / "outside.py")
    out = tmp_path / "src_jax"

    def migrate(**options):
        return package.migrate(tmp_path / "src", runs=tmp_path / "runs", **options)

    result = migrate()
    assert (set(result.problems), set(result.left_alone)) == ({"sub/bad.py", "deep.py"}, {"env", "data", "link.py"})
    assert (out / "notes.txt").read_text() == "hello"
    assert "É = jnp.ones(1)" in (out / "a.py").read_text("latin-1")

    (tmp_path / "src/old.py").unlink()
    (out / "mine.py").write_text("mine")
    migrate()
    assert not (out / "old.py").exists()
    (out / "a.py").write_text("edited")
    assert migrate().notes == ["Your edits to a.py were kept."]
    (tmp_path / "src/mine.py").write_text("A = 1")
    with pytest.raises(package.InputError, match=r"mine\.py.*--force"):
        migrate()
    (tmp_path / "src/mine.py").unlink()
    assert (out / "a.py").read_text() == "edited"
    migrate(force=True)
    assert ((out / "mine.py").read_text(), "jnp" in (out / "a.py").read_text("latin-1")) == ("mine", True)


def test_neither_an_unimportable_file_nor_an_idle_class_is_verified(tmp_path):
    project(tmp_path, {"Net": ("self.idle, self.last = Idle(), Inheriting()", "return self.last(x * 2)")}, ["Net"])
    idle = "class Idle(nn.Module):\n    def encode(self, x):\n        return x\n"
    idle += "class Inheriting(nn.ReLU):\n    def fuse(self):\n        return self\n"
    script = "import torch\nclass Trained(torch.nn.Linear):\n    pass\ntorch.optim.LBFGS(Trained(1, 1).parameters())\n"
    with (tmp_path / "src/net.py").open("a") as net, (tmp_path / "examples.py").open("a") as examples:
        net.write(idle)
        examples.write("    import script\n    yield script.Trained(2, 3), (torch.randn(2),), {}\n")
    others = {
        "script.py": f"{script}import sizes, half\nif __name__ == '__main__':\n    n = 1\n    print(n)\n",
        "sizes.py": "WIDTH = 3\n",
        "half.py": "import absent\nx = len('é')\ny = absent.load(\n    x)\nclass A(absent.B):\n    z = len('')\n",
        "helper.py": "import torch\n\nSCALE = 2\n",
    }
    write_files(tmp_path / "src", {path: text.encode() for path, text in others.items()})
    examples = (tmp_path / "examples.py").read_text()
    (tmp_path / "examples.py").write_text(f"# coding: latin-1\n{examples}assert len('é') == 1\n", "latin-1")
    result = maxagent_json("migrate", "src", "--examples", "examples.py", cwd=tmp_path, status=1)
    found = {module["name"]: module["status"] for module in result["modules"]}
    assert found == {"Net": "verified", "Idle": "unverified", "Inheriting": "verified", "Trained": "unsupported"}
    unrun = {path: lines for path, lines in result["unrun_lines"].items() if path != "net.py"}
    assert unrun == {"script.py": [7, 8], "half.py": [3, 5, 6], "helper.py": [1, 2, 3]}
    assert "len('é')" in (tmp_path / "src_jax/parity_tests/migrated_examples.py").read_text("latin-1")
