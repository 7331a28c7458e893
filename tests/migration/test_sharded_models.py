"""Logical axes, the sharded check and memory plans, on one migration of a small decoder."""

import runpy
import shutil

import pytest
from command import assert_refused, maxagent, maxagent_json

MODEL = """import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.c, self.d = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, x):
        query, key, value = self.a(x).view(len(x), -1, 6, x.shape[-1] // 2).transpose(1, 2).chunk(3, 1)
        x = x + self.b(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.d(self.c(x).tanh())


class Decoder(nn.Module):
    def __init__(self, vocab=8, width=8, depth=1):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab, bias=False)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(depth)])

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x * self.gain


class Shift(Gain):
    def forward(self, x):
        return x + self.gain
"""
EXAMPLES = """import torch
from model import *

def examples():
    yield Decoder(), (torch.randint(0, 8, (2, 5)),), {}
    yield Gain(), (torch.randn(2, 8),), {}
    yield Shift(), (torch.randn(2, 8),), {}
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    (folder / "src").mkdir()
    (folder / "src/model.py").write_text(MODEL)
    (folder / "examples.py").write_text(EXAMPLES)
    maxagent_json("migrate", "src", "--examples", "examples.py", cwd=folder)
    return folder / "src_jax"


def test_axes_are_named_by_their_use_where_names_and_sizes_say_nothing(out):
    assert runpy.run_path(out / "nnx_support/axes.py")["LOGICAL_AXES"] == {
        "Decoder": {"table.weight": ("vocab", "embed"), "head.weight": ("vocab", "embed")},
        "Block": {
            "a.weight": ("heads", "embed"),
            "b.weight": ("embed", "heads"),
            "c.weight": ("mlp", "embed"),
            "c.bias": ("mlp",),
            "d.weight": ("embed", "mlp"),
        },
    }


def test_verify_finds_outputs_and_gradients_that_are_wrong_only_when_sharded(out, tmp_path):
    code = (shutil.copytree(out, tmp_path / "out") / "model.py").read_text()
    # As with a sum over the devices where their mean was meant: once in the result, and once in the gradient alone.
    nothing = "(jax.device_count() - 1) * (x - jax.lax.stop_gradient(x))"
    code = code.replace("return x * ", "return jax.device_count() * x * ")
    (tmp_path / "out/model.py").write_text("import jax\n" + code.replace("x + self.gain", f"{nothing} + x + self.gain"))
    result = maxagent_json("verify", "out", "--source", out.with_name("src"), cwd=tmp_path, status=1)

    assert {module["status"] for module in result["modules"]} == {"verified"}
    decoder, gain, shift = sorted(result["sharding"]["models"], key=lambda model: model["example"])
    assert (decoder["status"], decoder["share"]) == ("verified", 1)
    assert decoder["output_error"] < 1e-5 and decoder["gradient_error"] < 1e-5
    assert gain["status"] == shift["status"] == result["sharding"]["status"] == "mismatch"
    assert "gradient" in shift["reason"] and "gradient" not in gain["reason"]


@pytest.mark.parametrize("mesh", ["2x4", "fsdp=0", "model=2", "fsdp=2,fsdp=4", "fsdp=128", ""])
def test_verify_refuses_a_mesh_that_it_cannot_simulate(out, mesh):
    assert_refused(maxagent("verify", out, "--mesh", mesh, cwd=out.parent), "--mesh")


def test_a_plan_that_does_not_fit_is_refused_with_changes_that_do(out, tmp_path):
    (tmp_path / "large.py").write_text(
        "import torch\nfrom model import Decoder\ndef examples():\n"
        "    yield Decoder(50257, 32768, 2), (torch.zeros(8, 1024, dtype=torch.long),), {}\n"
    )
    asked = "plan", out, "--examples", "large.py"
    plan = maxagent_json(*asked, "--slice", "v5e-8", "--mesh", "fsdp=2,tensor=4", cwd=tmp_path, status=1)
    count, full = 2 * 50257 * 32768 + 2 * (6 * 32768**2 + 32768), plan["memory"]["full"]
    assert (plan["parameter_count"], plan["device_bytes"], plan["fits"]) == (count, 16 * 2**30, False)
    assert full["parameters"] == full["gradients"] == full["optimizer"] / 2 == pytest.approx(4 * count / 8, rel=1e-4)
    assert full["estimated_activations"] > plan["memory"]["inference"]["estimated_activations"] > 4 * 1024 * 50257
    assert plan["alternatives"][-1].startswith("--slice tpu-v5e-")

    finished = maxagent(*asked, *plan["alternatives"][-1].split(), cwd=tmp_path)
    assert finished.returncode == 0 and "Full training fits, in an estimated" in finished.stdout


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--slice tpu-v9-8", "tpu-v6e-8"),
        ("--slice v5p-8 --mesh fsdp=8", "product is 4"),
        ("--slice v5p-7", "counts cores"),
        ("--slice h100-8 --mode tune", "inference, lora, full"),
        ("--slice h100-8 --batch 0", "--batch must be at least 1"),
        ("--slice h100-8 --model absent.json", "Cannot read --model"),
    ],
)
def test_plan_refuses_bad_options(out, options, phrase):
    assert_refused(maxagent("plan", out, *options.split(), cwd=out.parent), phrase)
