"""examples/prepare_for_sglang.py, with transformers as the reader. evals/post_training/sglang.py runs the real server."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

prepare = runpy.run_path(str(Path(__file__).parents[1] / "examples/prepare_for_sglang.py"))["prepare"]

SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}  # fmt: skip
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}  # fmt: skip


def save(folder, model_type="llama", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size="2KB")
    return folder


def logits_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.arange(20)[None]).logits


@pytest.mark.parametrize(
    "settings",
    [
        {"head_dim": 64, "attention_bias": True},
        {"head_dim": 8, "rope_parameters": LLAMA3, "dtype": torch.bfloat16},
        {"head_dim": 128, "model_type": "qwen3"},
    ],
)
def test_the_heads_have_128_features_and_the_logits_stay(tmp_path, settings):
    prepare(folder := save(tmp_path / "my model", **settings), served := tmp_path / "new/served")
    assert json.loads((served / "config.json").read_text())["head_dim"] == 128
    torch.testing.assert_close(logits_of(served), logits_of(folder), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"head_dim": 96},
        {"head_dim": 64, "model_type": "qwen3"},
        {"head_dim": 64, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 2.0}},
    ],
)
def test_heads_that_cannot_be_widened_are_refused(tmp_path, settings):
    with pytest.raises(ValueError, match="needs a multiple of 128"):
        prepare(save(tmp_path / "model", **settings), tmp_path / "served")
    assert not (tmp_path / "served").exists()


def test_nothing_is_overwritten(tmp_path):
    with pytest.raises(ValueError, match="Give a new name"):
        prepare(save(tmp_path), tmp_path)
