"""`state_dict`, `save_state_dict` and the files of `save_pretrained`, whose results PyTorch must load."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import support
from safetensors.torch import load_file

from maxagent.migration.emitted.support.hf.configs import PreTrainedConfig
from maxagent.migration.emitted.support.hf.models import PreTrainedModel


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.norm = torch.nn.BatchNorm1d(3)
        self.norm(torch.randn(4, 3))
        self.conv, self.up = torch.nn.Conv2d(4, 6, (2, 3), groups=2), torch.nn.ConvTranspose1d(2, 3, 4)
        self.half_width = torch.nn.Parameter(torch.randn(3).bfloat16(), requires_grad=False)
        self.scale = torch.nn.Parameter(torch.randn(()))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("nothing", torch.zeros(0, 2))
        self.register_buffer("cached", torch.ones(2), persistent=False)


class Ours(support.Module):
    def __init__(self):
        self.embedding, self.head = support.Embedding(5, 3), support.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.norm = support.BatchNorm1d(3)
        self.conv, self.up = support.Conv2d(4, 6, (2, 3), groups=2), support.ConvTranspose1d(2, 3, 4)
        self.half_width = support.FrozenParam(jnp.zeros(3, jnp.bfloat16))
        self.scale = nnx.Param(jnp.zeros(()))
        self.register_buffer("mask", jnp.zeros(3, bool))
        self.register_buffer("nothing", jnp.zeros((0, 2)))
        self.register_buffer("cached", jnp.ones(2), persistent=False)


def test_pytorch_gets_back_exactly_what_it_gave(tmp_path):
    given, model = Theirs().state_dict(), Ours()
    model.load_state_dict({key: tensor.double().numpy() for key, tensor in given.items()})
    support.save_state_dict(model, path := tmp_path / "new folder" / "model.safetensors")
    torch.testing.assert_close(load_file(path), dict(given), rtol=0, atol=0)
    Theirs().load_state_dict(load_file(path), strict=True)
    arrays = support.state_dict(model)
    assert arrays.keys() == given.keys()
    assert all(type(array) is np.ndarray and array.flags.writeable for array in arrays.values())


def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path):
    model, path = Ours(), tmp_path / "model.safetensors"
    support.save_state_dict(model, path)
    earlier = path.read_bytes()
    model.scale.get_raw_value().delete()
    with pytest.raises(RuntimeError, match="deleted"):
        support.save_state_dict(model, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == earlier


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(ValueError, match="Load its weights first"):
        support.state_dict(nnx.eval_shape(lambda: support.Linear(2, 2, rngs=nnx.Rngs(0))))
    with pytest.raises(TypeError, match="pass the model inside it"):
        support.state_dict(nnx.Dict(model=Ours()))
    with pytest.raises(ValueError, match="is not a file"):
        support.save_state_dict(Ours(), tmp_path)


class Published(PreTrainedModel):
    """transformers' own models are saved, and loaded there, in tests/migration/libraries/test_transformers.py."""

    def __init__(self, dtype=jnp.float32):
        super().__init__(PreTrainedConfig())
        self.first, self.second = (nnx.Param(jnp.asarray(np.full(100, value, dtype))) for value in (1, 2))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_new_save_replaces_the_earlier_weights_and_nothing_else(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    Published().save_pretrained(tmp_path)
    Published().save_pretrained(tmp_path, variant="fp32")
    kept = {"tokenizer.json", "config.json", "model.fp32.safetensors"}
    Published(jnp.bfloat16).save_pretrained(tmp_path, max_shard_size="0.3KB")
    homes = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert homes == {"first": "model-00001-of-00002.safetensors", "second": "model-00002-of-00002.safetensors"}
    assert contents(tmp_path).keys() == {*kept, *homes.values(), "model.safetensors.index.json"}
    torch.testing.assert_close(load_file(tmp_path / homes["second"]), {"second": torch.full((100,), 2.0).bfloat16()})
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["architectures"], config["dtype"], config["torch_dtype"]) == (["Published"], "bfloat16", "bfloat16")
    Published().save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == {*kept, "model.safetensors"}


def test_a_failed_save_leaves_the_earlier_folder_whole(tmp_path):
    model = Published()
    model.save_pretrained(tmp_path)
    earlier = contents(tmp_path)
    with pytest.raises(ValueError, match="such as '5GB'"):
        model.save_pretrained(tmp_path, max_shard_size="large")
    with pytest.raises(NotADirectoryError, match="Give save_pretrained a folder"):
        model.save_pretrained(tmp_path / "config.json")
    model.second.get_raw_value().delete()
    with pytest.raises(RuntimeError, match="deleted"):
        model.save_pretrained(tmp_path, max_shard_size=400)
    assert contents(tmp_path) == earlier


def test_a_configuration_stands_for_each_of_its_layers_and_saves_no_more_for_that():
    config = PreTrainedConfig(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    assert config.per_layer_config["full_attention"] is config.per_layer_config[1] is config
    assert "per_layer_config" not in config.to_dict()
    config.update({"per_layer_config": {1: {"head_dim": 4}}})
    with pytest.raises(NotImplementedError, match="sets per_layer_config"):
        config.per_layer_config[1]
