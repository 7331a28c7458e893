"""The commands of docs/post_training.md, on a tiny Llama and 8 simulated devices."""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from command import ROOT, maxagent
from transformers import AutoModelForCausalLM, LlamaConfig

EVALS = ROOT / "evals/post_training"
DATA = ROOT / "examples/capitals.jsonl"
TUTORIAL = (ROOT / "docs/post_training.md").read_text().partition("## Tutorial")[2].partition("\n## ")[0]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "tie_word_embeddings": True}
# A random model knows no capitals and needs larger steps. These follow the tutorial's options, and so replace them.
TINY_OPTIONS = {
    "sft": ["--learning-rate=3e-3"],
    "dpo": ["--learning-rate=3e-4"],
    "grpo": "--learning-rate=5e-3 --data=paris.jsonl --new-tokens=2 --generations=32 --temperature=0.5 --steps=35".split(),
}

pytorch_losses = runpy.run_path(str(EVALS / "pytorch_training.py"))["losses"]
tokenizer_of = runpy.run_path(str(EVALS / "tiny_tokenizer.py"))["tokenizer_of"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def make_tiny_model(folder):
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=64, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, **SIZES)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer_of(DATA.read_text()).save_pretrained(folder)


def kill_after_a_checkpoint(command, folder, environment):
    """By step 9 the checkpoint of step 4 is whole, since saving that of step 8 waits for it."""
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 9:") for line in process.stdout)
        process.send_signal(signal.SIGKILL)


def follow_tutorial(folder):
    """Run its commands, and return what each script wrote to stderr."""
    environment, errors = dict(os.environ), {}
    lines = "".join(blocks("sh")).replace("\\\n", "").replace("$MODEL", "tiny").splitlines()
    for words in map(shlex.split, lines):
        match words:
            case ["export", setting]:
                environment.update([setting.split("=")])
            case ["maxagent", *arguments]:
                finished = maxagent(*arguments, cwd=folder)
                assert finished.returncode == 0, finished.stdout + finished.stderr
            case ["python", script, *arguments]:
                method = script.removeprefix("chat_jax/tunix_").removesuffix(".py")
                command = [sys.executable, EVALS / "inspected.py", script, *arguments, *TINY_OPTIONS[method]]
                if method == "sft":
                    kill_after_a_checkpoint(command, folder, environment)
                finished = subprocess.run(
                    command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
                )
                assert finished.returncode == 0, finished.stderr
                errors[method] = finished.stderr
            case _:
                assert words[0].startswith("MODEL=")
    return errors


def metrics(run, name):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return np.array([row[name] for row in rows])


# One test, or each of pytest's workers would follow the tutorial for itself.
def test_the_tutorial(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "paris.jsonl").write_text(re.sub(r'"answer": "[^"]*"', '"answer": "Paris"', DATA.read_text()))
    make_tiny_model(tmp_path / "tiny")

    errors = follow_tutorial(tmp_path)

    assert re.search(r"Resuming after step [48]\.", errors["sft"])
    assert not any("Warning" in text for text in errors.values())
    for method, weights, rate in ("sft", "tiny", 3e-3), ("dpo", "sft_run/model", 3e-4):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path / weights), tokenizer_of(DATA.read_text())
        options = {"steps": 10, "batch_size": 4, "learning_rate": rate}
        expected = pytorch_losses(method, model, lambda model, tokens: model(tokens).logits, tokenizer, DATA, **options)
        assert expected[-1] < 0.9 * expected[0]
        assert metrics(tmp_path / f"{method}_run", "loss") == pytest.approx(expected, abs=1e-5)

    sft, grpo = (json.loads((tmp_path / run / "inspection.json").read_text()) for run in ("sft_run", "grpo_run"))
    assert (sft["devices"], sft["changed"], sft["adapters"]) == (8, 11, 0)
    assert sft["largest_share"] <= 1.2
    assert (grpo["devices"], grpo["changed"], grpo["adapters"]) == (4, 0, 14)
    rewards = metrics(tmp_path / "grpo_run", "reward")
    assert rewards[-5:].mean() > rewards[:5].mean() + 0.2

    before, after = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name)(torch.tensor(grpo["tokens"])).logits.detach().numpy()
        for name in ("tiny", "grpo_run/model")
    )
    assert np.abs(after - grpo["logits"]).max() < 1e-4 < 0.1 < np.abs(after - before).max()

    monkeypatch.chdir(tmp_path)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(blocks("python")[0], {})
    assert printed.getvalue().strip()
