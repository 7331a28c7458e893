"""Converting checkpoints with `maxagent.weights`."""

import argparse
import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from parity import support
from safetensors.torch import load_file, save_file

import maxagent


def test_a_wrapped_prefixed_tied_bfloat16_checkpoint(tmp_path):
    weight = torch.arange(4.0).reshape(2, 2).t().bfloat16()
    state = {"module._orig_mod.0.weight": weight, "module._orig_mod.1.weight": weight}
    torch.save(
        {"best": np.float64(0.5), "losses": np.ones(2, "f4"), "args": argparse.Namespace(lr=1), "model": state},
        tmp_path / "last run.pt",
    )
    result = maxagent.weights(tmp_path / "last run.pt", tmp_path / "out.safetensors")
    assert (result.unwrapped, result.tied, result.dtypes) == (["model"], [["0.weight", "1.weight"]], ["bfloat16"])
    model = support.Sequential(support.Linear(2, 2, bias=False), support.Linear(2, 2, bias=False))
    support.load_state_dict(model, result.out)
    assert model(jnp.array([1.0, 0.0])).tolist() == [2, 3]
    with pytest.raises(maxagent.InputError, match="--force"):
        maxagent.weights(tmp_path / "last run.pt", result.out)


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "1.safetensors")
    (tmp_path / "model.index.json").write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.bin"}}))
    with pytest.raises(maxagent.InputError, match=r"2\.bin"):
        maxagent.weights(tmp_path, tmp_path / "out.safetensors")
    torch.save({"a": torch.zeros(1), "b": torch.zeros(2), "step": np.int64(3)}, tmp_path / "2.bin")
    joined = load_file(maxagent.weights(tmp_path, tmp_path / "out.safetensors").out)
    assert {key: value.tolist() for key, value in joined.items()} == {"a": [1], "b": [0, 0]}


def test_a_stale_index_is_passed_over_and_a_link_is_not_written_through(tmp_path):
    save_file({"a": torch.ones(1).to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    for name in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        (tmp_path / name).write_text(json.dumps({"weight_map": {"a": "gone"}}))
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "link").symlink_to("mine")
    assert maxagent.weights(tmp_path, tmp_path / "link", force=True).dtypes == ["float8_e4m3fn"]
    assert (tmp_path / "mine").read_text() == "mine" and not (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(("is_whole_model", "phrase"), [(True, "would run code"), (False, "damaged")])
def test_what_is_not_plain_tensors_is_refused(tmp_path, is_whole_model, phrase):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    if not is_whole_model:
        (tmp_path / "model.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:200])
    with pytest.raises(maxagent.InputError, match=phrase):
        maxagent.weights(tmp_path / "model.pt", tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()
