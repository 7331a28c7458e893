"""`state_dict` and `save_state_dict`, whose results PyTorch must load."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import support
from safetensors.torch import load_file


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.norm = torch.nn.BatchNorm1d(3)
        self.norm(torch.randn(4, 3))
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
