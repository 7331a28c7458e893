"""Recipes for a model that is not from transformers.

It is in a package, takes the length first and has a limit to it, holds a plain tensor and a frozen weight, and notes
things on itself.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from command import ROOT, assert_refused, maxagent, maxagent_json
from safetensors.torch import load_file, save_file

EVALS = ROOT / "evals/post_training"
DATA = ROOT / "examples/capitals.jsonl"
MODEL = """import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.causal, self.last_size, self.scales = causal, None, torch.linspace(1, 2, 8)
        self.embed, self.place = nn.Embedding(64, 8), nn.Embedding(24, 8)
        self.mix, self.head, self.drop = nn.Linear(8, 8), nn.Linear(8, 64), nn.Dropout(0.5)
        self.mix.weight.requires_grad_(False)

    def forward(self, tokens):
        assert len(tokens) <= 24, "the context is 24 tokens"
        x = self.embed(tokens) * self.scales + self.place(torch.arange(len(tokens)))[:, None]
        context = x.cumsum(0) if self.causal else x.sum((0, 1))
        self.last_size = x.norm()
        return {"state": x, "logits": self.head(self.drop(x + self.mix(context).sin()))}
"""
EXAMPLES = """import torch
from words.model import Mixer

def examples():
    tokens = torch.randint(64, (5, 2))
    yield Mixer(causal=False), (tokens,), {}
    yield Mixer(), (tokens,), {}
"""
ROW = '{"prompt": "What is", "completion": "Paris"}\n'
BAD_DATA = {
    "line 2: Expecting": ROW + "{oops\n",
    "line 1: it is no JSON object": "[1]\n",
    "line 3: it has no 'completion'": ROW + '\n{"prompt": "What"}\n',
    "neither a text nor a list of messages": '{"prompt": 3, "completion": "Paris"}\n',
    "a message has no content": '{"messages": [{"role": "user", "content": "What"}, {"role": "assistant"}]}\n',
    "no row of at most 1024 tokens": "",
    "the context is 24 tokens": json.dumps({"text": "Paris " * 40}),
}
BAD_OPTIONS = {
    "needs 8 devices": ["--mesh=fsdp=2,tensor=4"],
    "write it like fsdp=2,tensor=4": ["--mesh=2x4"],
    "matches no layer": ["--lora-rank=2", "--lora-modules=absent"],
    "mix.bias has shape (9,)": ["--weights=wider.safetensors"],
    "has no tokenizer": ["--tokenizer=./words"],
    "is not empty, and holds no run": ["--output=words"],
    "give each axis only once": ["--mesh=fsdp=2,fsdp=1"],
    "editor is not empty": ["--output=editor"],
    "cannot write to": ["--output=examples.py/run"],
    "differs in its seed": ["--output=sft run", "--seed=1"],
    "differs in its weights": ["--output=sft run", "--weights=sft run/model/model.safetensors"],
    "is already at step 6": ["--output=sft run", "--steps=5"],
    "no checkpoint to resume from": ["--output=tidied"],
}

pytorch_losses = runpy.run_path(str(EVALS / "pytorch_training.py"))["losses"]
tokenizer_of = runpy.run_path(str(EVALS / "tiny_tokenizer.py"))["tokenizer_of"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "words").mkdir()
    (tmp_path / "words/__init__.py").touch()
    (tmp_path / "words/model.py").write_text(MODEL)
    (tmp_path / "examples.py").write_text(EXAMPLES)
    maxagent_json("migrate", "words", "-o", "my out", "--examples", "examples.py", cwd=tmp_path)
    return tmp_path


def run_scripts(folder, commands):
    driver = Path(__file__).with_name("run_scripts.py")
    finished = subprocess.run(
        [sys.executable, driver], input=json.dumps(commands), cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_it_trains_as_in_pytorch_resumes_and_refuses_bad_input(folder):
    assert_refused(maxagent("recipe", "my out", "sft", "--example", 1, cwd=folder), "1: Mixer is not causal")
    first = maxagent_json("recipe", "my out", "sft", cwd=folder)
    assert (first["model"], first["samples_with_cache"], first["kept"]) == ("Mixer", False, [])
    builder = Path(first["builder"])
    builder.write_text(builder.read_text() + "# Mine.\n")
    assert maxagent_json("recipe", "my out", "grpo", cwd=folder)["kept"] == ["tunix_recipe/builder.py"]
    assert builder.read_text().endswith("# Mine.\n")

    torch.manual_seed(0)
    model, tokenizer = runpy.run_path(str(folder / "words/model.py"))["Mixer"](), tokenizer_of(DATA.read_text())
    save_file(model.state_dict(), folder / "weights.safetensors")
    save_file(model.state_dict() | {"mix.bias": torch.zeros(9)}, folder / "wider.safetensors")
    tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "my data.jsonl").write_text(DATA.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    for number, text in enumerate(BAD_DATA.values()):
        (folder / f"{number}.jsonl").write_text(text)
    (folder / "editor").mkdir()
    (folder / "editor/settings.json").write_text('{"theme": "dark"}')
    (folder / "tidied/model").mkdir(parents=True)
    (folder / "tidied/settings.json").write_text('{"method": "sft", "lora_modules": ".*"}')
    (folder / "unanswered.jsonl").write_text(ROW)
    shared = ["--weights=weights.safetensors", "--tokenizer=tokenizer", "--data=my data.jsonl", "--batch-size=4"]
    sft, grpo = ([f"my out/tunix_{method}.py", *shared, "--learning-rate=0.02"] for method in ("sft", "grpo"))
    grpo += ["--new-tokens=3", "--generations=4", "--lora-rank=2"]
    good = [
        [*sft, "--steps=6", "--output=sft run"],
        [*grpo, "--steps=4", "--output=whole"],
        [*grpo, "--steps=2", "--output=parts"],
        [*grpo, "--steps=4", "--output=parts"],
    ]
    bad = [[*sft, f"--data={number}.jsonl"] for number in range(len(BAD_DATA))]
    bad += [[*sft, *options] for options in BAD_OPTIONS.values()]
    bad += [[*grpo, "--data=unanswered.jsonl"]]
    diverging = [*grpo, "--steps=4", "--output=diverged", "--learning-rate=1e38"]

    (divergence, _), *endings = run_scripts(folder, [diverging, *good, *bad])

    assert [status for status, _ in endings] == [0] * len(good) + [2] * len(bad), endings
    for phrase, (_, message) in zip(
        [*BAD_DATA, *BAD_OPTIONS, "line 1: it has no 'answer'"], endings[len(good) :], strict=True
    ):
        assert phrase in message
    assert not (folder / "sft_run").exists()
    assert "The weights after step 4 are not finite" in divergence
    assert not any((folder / "diverged" / part).exists() for part in ("model", "checkpoints/actor/4"))

    def logits_of(model, tokens):
        return model(tokens.T)["logits"].transpose(0, 1)

    expected = pytorch_losses("sft", model, logits_of, tokenizer, DATA, steps=6, batch_size=4, learning_rate=0.02)
    assert [row["loss"] for row in metrics(folder / "sft run")] == pytest.approx(expected, abs=1e-5)
    exported = load_file(folder / "sft run/model/model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), atol=1e-4, rtol=0)

    assert "Resuming after step 2" in endings[3][1]
    assert metrics(folder / "parts") == metrics(folder / "whole")
    assert len(np.unique([row["reward"] for row in metrics(folder / "whole")])) == 4
    parts, whole = (load_file(folder / run / "model/model.safetensors") for run in ("parts", "whole"))
    torch.testing.assert_close(parts, whole)
    loaded = load_file(folder / "weights.safetensors")
    assert [key for key in loaded if not torch.equal(whole[key], loaded[key])] == ["mix.weight"]


def test_a_bad_method_or_folder_is_refused(tmp_path):
    assert_refused(maxagent("recipe", ".", "ppo", cwd=tmp_path), "Choose one of sft, dpo, grpo")
    assert_refused(maxagent("recipe", ".", "sft", cwd=tmp_path), "holds no migration")
