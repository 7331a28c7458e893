"""`load_state_dict`: where weights come from, abstract models and shardings."""

import json
import os
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import support, write_support
from safetensors.numpy import save_file


class Net(support.Module):
    def __init__(self, width, scale=2.0, *, rngs=None):
        self.body = support.Sequential(support.Linear(3, width, rngs=rngs), support.Dropout(0.5, rngs=rngs))
        self.first, self.second = (support.Linear(width, width, bias=False, rngs=rngs) for _ in range(2))
        self.second.weight = self.first.weight
        self.ramp = support.new_buffer(jnp.arange(width) * scale, persistent=False)
        self.plain = jnp.full(width, scale)

    def __call__(self, x):
        return self.second(self.first(self.body(x))) * self.ramp[...] + self.plain


def abstract():
    return nnx.eval_shape(lambda: Net(8, scale=3.0, rngs=nnx.Rngs(1)))


@pytest.fixture
def saved(tmp_path):
    """A model, and a folder with its weights in two shards."""
    model = Net(8, scale=3.0, rngs=nnx.Rngs(0)).eval()
    places = {"body.0.weight": "a.safetensors", "body.0.bias": "b.safetensors", "first.weight": "b.safetensors"}
    folder = tmp_path / "my weights"
    folder.mkdir()
    for shard in set(places.values()):
        save_file(
            {key: np.asarray(model.state_dict()[key][...]) for key in places if places[key] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    return model, folder


def test_an_abstract_model_gets_its_weights_and_all_that_checkpoints_lack(saved):
    original, folder = saved
    model, x = abstract().eval(), jnp.ones((2, 3))
    support.load_state_dict(model, folder)
    assert model.second.weight is model.first.weight
    assert nnx.graphdef(model) == nnx.graphdef(original)
    call = nnx.jit(lambda model, x: model(x))
    np.testing.assert_allclose(call(model, x), original(x), rtol=1e-5)
    assert not np.array_equal(call(model.train(), x), call(model, x))


def test_weights_that_a_lenient_load_lacks_start_afresh():
    model = abstract()
    unmatched = support.load_state_dict(model, {"first.weight": np.eye(8)}, strict=False)
    assert unmatched.missing_keys == ["body.0.weight", "body.0.bias"]
    assert 0 < jnp.abs(model.body[0].weight[...]).max() < 3**-0.5
    np.testing.assert_array_equal(model.second.weight[...], np.eye(8))


def test_a_change_after_the_constructor_is_not_lost_silently(saved):
    def stretched():
        model = Net(8, rngs=nnx.Rngs(0))
        model.ramp[...] *= 4
        return model

    with pytest.raises(ValueError, match="ramp is in no checkpoint, and was changed after"):
        support.load_state_dict(nnx.eval_shape(stretched), saved[1])
    halved = nnx.eval_shape(lambda: support.cast_module(Net(8, rngs=nnx.Rngs(0)), jnp.bfloat16))
    support.load_state_dict(halved, saved[1])
    assert (halved.ramp.dtype, halved.ramp[1]) == (jnp.bfloat16, 2)


def test_assigned_weights_keep_their_dtype():
    model = support.Linear(1, 1, bias=False)
    model.load_state_dict({"weight": jnp.ones((1, 1), jnp.bfloat16)}, assign=True)
    assert (model.weight.dtype, model.weight[0, 0]) == (jnp.bfloat16, 1)


def test_what_cannot_be_made_again_is_named(saved):
    def build():
        model = Net(8, rngs=nnx.Rngs(0))
        model.later = jnp.ones(2)
        return model

    with pytest.raises(ValueError, match="later is in no checkpoint"):
        support.load_state_dict(nnx.eval_shape(build), saved[1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_narrow_floats_are_read_from_the_single_file_before_a_stale_index(saved, dtype):
    save_file({"weight": np.full((2, 3), 1.5, dtype)}, saved[1] / "model.safetensors")
    model = support.Linear(3, 2, bias=False)
    support.load_state_dict(model, str(saved[1]))
    assert model.weight.dtype == jnp.float32 and (model.weight[...] == 1.5).all()


def test_from_the_hub_only_the_chosen_files_come_and_shards_by_their_indexs_names(saved, tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns):
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            shutil.copy(file, cache)
        return cache

    (original, remote), cache = saved, tmp_path / "cache"
    cache.mkdir()
    (remote / "pytorch_model.bin").write_text("large")
    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(snapshot_download=snapshot_download))
    support.load_state_dict(model := Net(8, rngs=nnx.Rngs(5)), "someone/net")
    np.testing.assert_array_equal(model.first.weight[...], original.first.weight[...])
    assert sorted(file.name for file in cache.iterdir()) == [
        "a.safetensors",
        "b.safetensors",
        "model.safetensors.index.json",
    ]


def test_a_published_model_may_have_only_pytorchs_files_or_a_variant(tmp_path):
    torch.save({"w": torch.zeros(1)}, tmp_path / "part one.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"w": "part one.bin"}}))
    save_file({"w": np.ones(1)}, tmp_path / "model.fp16.safetensors")
    assert support.hf._published_tensors(tmp_path)["w"].read() == 0
    assert support.hf._published_tensors(tmp_path, variant="fp16")["w"].read() == 1


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda folder: (folder / "b.safetensors").unlink(), "not beside it: b.safetensors"),
        (
            lambda folder: (folder / "b.safetensors").write_bytes((folder / "b.safetensors").read_bytes()[:-9]),
            "damaged",
        ),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("[]"), "no index"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "holds 2 safetensors"),
        (lambda folder: folder.rename(folder.with_name("moved")), "does not exist"),
    ],
)
def test_a_spoiled_checkpoint_is_named_and_changes_nothing(saved, spoil, phrase):
    model = Net(8, rngs=nnx.Rngs(5))
    before = jax.tree.leaves(nnx.state(model, nnx.Param))
    spoil(saved[1])
    with pytest.raises((ValueError, FileNotFoundError), match=phrase):
        support.load_state_dict(model, saved[1])
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(model, nnx.Param)), strict=True))


SHARDED = """
import jax, numpy as np, pytest
from flax import nnx
from nnx_support import Linear, load_state_dict
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
rows, columns = jax.NamedSharding(mesh, jax.P("model")), jax.NamedSharding(mesh, jax.P(None, "model"))
weights, x = {"weight": np.arange(48.0).reshape(16, 3), "bias": np.ones(16)}, np.ones((2, 3))
for shardings in (rows, {"weight": rows}, lambda key, shape: rows if len(shape) == 2 else None):
    model = nnx.eval_shape(lambda: Linear(3, 16, rngs=nnx.Rngs(0)))
    load_state_dict(model, weights, shardings=shardings)
    load_state_dict(model, weights)  # It stays where it is.
    assert [shard.data.shape for shard in model.weight[...].addressable_shards] == [(2, 3)] * 8
    np.testing.assert_allclose(nnx.jit(lambda model, x: model(x))(model, x), x @ weights["weight"].T + 1)
for shardings, phrase in (({"weight": columns}, "does not divide"), ({"wieght": rows}, "wieght")):
    with pytest.raises(ValueError, match=phrase):
        load_state_dict(model, weights, shardings=shardings)
print("sharded")
"""


def test_weights_are_spread_over_devices(tmp_path):
    write_support(tmp_path, ["Linear"])
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    assert subprocess.check_output([sys.executable, "-c", SHARDED], cwd=tmp_path, env=settings) == b"sharded\n"
