"""`torch.save` and `torch.load` in migrated code."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import io
import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import Snippet, support, write_support
from safetensors.numpy import load_file

from maxagent.migration import support_library

Pair = collections.namedtuple("Pair", "first second")


class Kind(enum.Enum):
    SMALL = 1


@dataclasses.dataclass(frozen=True)
class Config:
    width: int
    kind: Kind = Kind.SMALL


PLAIN = {
    "step": 2**40,
    "best": float("inf"),
    "args": argparse.Namespace(betas=(0.9, 0.95), out=Path("a b"), name="é", tags={1}),
    "config": Config(3),
    "others": [None, True, b"\xff", 1j, Pair(1, 2), range(3), collections.Counter("aab"), {3: "x", (1, 2): "y"}],
    "history": collections.defaultdict(list, loss=[0.5]),
    "scalars": [np.float64(0.25), np.int64(2**40), np.bool_(True), np.str_("text"), np.dtype("f2")],
}
ARRAYS = [np.arange(6.0).reshape(2, 3).T, np.array(["ab", "c"]), np.array([None, 1]), np.zeros((0, 2), ">i4")]


def assert_plain_data_survived(loaded):
    assert repr({key: loaded[key] for key in PLAIN}) == repr(PLAIN)
    for array, expected in zip(loaded["arrays"], ARRAYS, strict=True):
        assert type(array) is np.ndarray and array.shape == expected.shape and array.tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_pytorchs_checkpoints_load_with_all_that_lies_beside_the_weights(tmp_path, options):
    base = torch.arange(24.0).reshape(4, 6)
    tensors = collections.OrderedDict(whole=base, strided=base.t()[1::2, 1:], expanded=base[1].expand(2, 6))
    tensors |= {"parameter": torch.nn.Parameter(base[2]), "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    tensors |= {"bfloat16": base.bfloat16(), "bool": base > 3, "conjugate": (base * 1j).conj()}
    if "_use_new_zipfile_serialization" not in options:
        tensors["float8"] = base[1:3].to(torch.float8_e4m3fn)[1]
    extras = {"ids": torch.tensor([2**40]), "about": [base.shape, torch.float16, torch.device("cpu")], "arrays": ARRAYS}
    torch.save({"model": tensors, **extras, **PLAIN}, tmp_path / "ckpt.pt", **options)
    loaded = support.load(tmp_path / "ckpt.pt", map_location="cpu")
    assert_plain_data_survived(loaded)
    assert (loaded["ids"].tolist(), loaded["about"]) == ([2**40], [(4, 6), jnp.float16, jax.devices()[0]])
    for key, tensor in tensors.items():
        array = loaded["model"][key]
        assert isinstance(array, jax.Array) and (array.shape, array.tolist()) == (tensor.shape, tensor.tolist()), key
        assert array.dtype.name == str(tensor.dtype).removeprefix("torch.").replace("int64", "int32")


def test_what_is_saved_is_safetensors_and_comes_back_as_it_was(tmp_path):
    model, file = support.Linear(2, 3), tmp_path / "ckpt.pt"
    support.save(model.state_dict(), file)
    assert load_file(file).keys() == {"weight", "bias"}
    narrow, key = jnp.ones((), jnp.float8_e5m2), jax.random.key(3)
    support.save({"model": model.state_dict(), "jax": [narrow, key, jnp.bfloat16], "arrays": ARRAYS, **PLAIN}, file)
    assert_plain_data_survived(loaded := support.load(file))
    assert repr(loaded["jax"]) == repr([narrow, key, jnp.bfloat16])
    assert repr(loaded["model"]["weight"]) == repr(model.weight[...])


def test_a_save_that_fails_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    support.save({"step": 1}, file := tmp_path / "ckpt.pt")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        support.save({"step": 2}, file)
    assert support.load(file) == {"step": 1} and list(tmp_path.iterdir()) == [file]


class Net(support.Module):
    def __init__(self, rngs):
        self.config, self.activations = Config(3), (jax.nn.relu, functools.partial(jax.nn.gelu, approximate=False))
        self.body = support.Sequential(support.LSTM(3, 3, rngs=rngs))
        self.norm, self.drop = support.BatchNorm1d(3), support.Dropout(0.5, rngs=rngs)
        self.first, self.second = support.Linear(3, 3, rngs=rngs), support.Linear(3, 3, rngs=rngs)
        self.second.weight = self.first.weight
        self.head = self.tail

    def tail(self, x):
        return self.second(self.activations[1](self.first(x)))

    def __call__(self, x):
        return self.head(self.drop(self.norm(self.activations[0](self.body(x)[0]))))


def test_a_whole_module_and_its_optimiser_come_back_tied_and_with_their_streams():
    model = Net(nnx.Rngs(0))
    optimiser = support.Adam(model.parameters())
    support.set_grad(model.first.bias, jnp.ones(3))
    optimiser.step()
    support.save([model, optimiser], file := io.BytesIO())
    copy, copied_optimiser = support.load(io.BytesIO(file.getvalue()))
    assert copy.second.weight is copy.first.weight and list(copied_optimiser.state) == [id(copy.first.bias)]
    x = jnp.arange(12.0).reshape(4, 3)
    np.testing.assert_allclose(nnx.jit(lambda model: model(x))(copy), model(x), atol=1e-5)


WHOLE = """
class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.scale = 3
    def forward(self, x):
        return super().forward(x) * self.scale
class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad = False
        self.rnn = nn.RNN(4, 2, 2, "relu", bidirectional=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, activation="gelu"), 1)
        self.body = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3), nn.LeakyReLU(0.3), Scaled())
        self.register_buffer("shift", torch.randn(4), persistent=False)
    def forward(self, tokens):
        x = self.encoder(self.rnn(self.embed(tokens))[0]) + self.shift
        return self.head(F.dropout(self.body(x), 0.5, self.training))
"""


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_whole_module_that_pytorch_saved_loads_as_the_migrated_one(tmp_path, monkeypatch):
    snippet, tokens = Snippet(WHOLE), torch.arange(6).reshape(2, 3) % 5
    monkeypatch.setitem(sys.modules, "snippet", module := types.ModuleType("snippet"))
    vars(module).update(snippet.torch, __file__=str(tmp_path / "snippet.py"))
    (original := module.Whole())(tokens)
    expected = original.eval()(tokens).detach()
    torch.save(original, file := tmp_path / "model.pt")
    original.head.register_forward_hook(leave_a_mark)
    torch.save(original, tmp_path / "hooked.pt")
    vars(module).update(snippet.migrated())
    model, call = support.load(file), nnx.jit(lambda model: model(jnp.array(tokens)))
    np.testing.assert_allclose(call(model), expected, atol=1e-4)
    assert model.state_dict().keys() == original.state_dict().keys() and model.head.weight is model.embed.weight
    assert isinstance(model.head.bias, support.FrozenParam) and not np.allclose(call(model.train()), expected)
    with pytest.raises(ValueError, match="Linear has hooks"):
        support.load(tmp_path / "hooked.pt")


def test_state_dicts_that_were_pickled_still_load():
    loaded = support.load(io.BytesIO(pickle.dumps({"w": jnp.ones(2, jnp.bfloat16), "step": 3})))
    assert repr(loaded) == repr({"w": jnp.ones(2, jnp.bfloat16), "step": 3})


def leave_a_mark(path):
    Path(path).touch()


@pytest.mark.parametrize("function", [os.mkdir, leave_a_mark, io.FileIO])
@pytest.mark.parametrize("library", [torch, support])
def test_a_checkpoint_runs_no_code(tmp_path, library, function):
    class Calls:
        def __reduce__(self):
            return function, (str(tmp_path / "mark"),)

    library.save({"extra": Calls()}, tmp_path / "ckpt.pt")
    with pytest.raises(ValueError, match=f"would run .*{function.__name__}"):
        support.load(tmp_path / "ckpt.pt")
    assert not (tmp_path / "mark").exists()


def test_getattr_gives_an_enums_member_and_nothing_else(tmp_path):
    class Attribute(str):
        def __reduce_ex__(self, protocol):
            return getattr, (Kind, str.__str__(self))

    member = next(iter(Kind))
    torch.save(Attribute(member.name), tmp_path / "member.pt")
    assert support.load(tmp_path / "member.pt") is member
    torch.save(Attribute("__init__"), tmp_path / "method.pt")
    with pytest.raises(ValueError, match=r"would run builtins\.getattr"):
        support.load(tmp_path / "method.pt")


@pytest.mark.parametrize(
    "save", [support.save, torch.save, functools.partial(torch.save, _use_new_zipfile_serialization=False)]
)
def test_a_file_that_is_cut_short_gives_one_error(tmp_path, save):
    save({"w": np.ones(99) if save is support.save else torch.ones(99)}, file := tmp_path / "ckpt.pt")
    for size in (file.stat().st_size - 40, 20, 0):
        os.truncate(file, size)
        with pytest.raises(ValueError, match=r"ckpt\.pt is damaged"):
            support.load(file)


def test_the_reader_goes_only_where_it_is_needed_and_needs_no_torch(tmp_path, monkeypatch):
    assert "Unpickler" not in support_library.support_source(["Linear", "save"])
    write_support(tmp_path, ["load"])
    (tmp_path / "saved_settings.py").write_text("class Config: ...")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(
        [torch.ones(1), argparse.Namespace(), importlib.import_module("saved_settings").Config()], tmp_path / "ckpt.pt"
    )
    code = "import sys, nnx_support; sys.modules['torch'] = None; print(*(type(item).__name__ for item in nnx_support.load('ckpt.pt')))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"ArrayImpl Namespace Config\n"


def test_a_state_dict_under_transformers_own_name_is_one_that_pytorch_loads(tmp_path):
    state = {
        "matrix": jnp.arange(6.0).reshape(2, 3).T,
        "brain": jnp.array([1.5, -2], jnp.bfloat16),
        "count": jnp.array(3),
        "empty": jnp.zeros((0, 2), bool),
    }
    support.save(state, tmp_path / "pytorch_model.bin")
    for loaded in torch.load(tmp_path / "pytorch_model.bin"), support.load(tmp_path / "pytorch_model.bin"):
        assert list(loaded) == list(state)
        for key, array in state.items():
            assert str(loaded[key].dtype).endswith(array.dtype.name)
            assert (tuple(loaded[key].shape), loaded[key].tolist()) == (array.shape, array.tolist())
