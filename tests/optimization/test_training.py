"""Profiling and patching the training step of a model that was written in JAX."""

import functools
import types

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxpr_as_fun

import maxagent as api
from maxagent.judge import find_target
from maxagent.optimization.patch_check import _write_patched_copy, check_patch
from maxagent.optimization.patching import PatchKernel
from maxagent.optimization.subject import find_model
from maxagent.optimization.worker import loading, programs

MODEL = """import jax
import jax.numpy as jnp


def attend(q, k, mask):
    weights = jax.nn.softmax(jnp.where(mask, q @ k.mT, -1e30))
    return weights @ k


def remembered(cache, x):
    cache.append(x)
    return sum(cache)


@jax.custom_vjp
def clipping_gradient(x):
    return x


clipping_gradient.defvjp(lambda x: (x, None), lambda _, change: (change.clip(-9, 9),))


def normalised(x):
    return jax.nn.softmax(clipping_gradient(x) @ x.mT) @ x


def loss(weights, x):
    mask = jnp.tri(x.shape[1], dtype=bool)
    x = remembered([], x)
    cache = []
    x = remembered(cache, x)
    x = normalised(x)

    def layer(x, weight):
        attended = attend(x @ weight, x, mask)
        return x + 1e-6 * attended, None

    return jnp.square(jax.lax.scan(jax.checkpoint(layer), x, weights)[0]).mean()
"""
EXAMPLES = """import jax
from net import loss
def examples():
    yield loss, (0.1 * jax.random.normal(jax.random.key(0), (3, 8, 8)), jax.random.normal(jax.random.key(1), (1, 256, 8))), {}
    yield lambda weight, x: weight * x, (jax.numpy.ones(2), jax.numpy.ones(2)), {}
"""
WITH_GRADIENT = """
plain, workload = workload, jax.custom_vjp(workload)
workload.defvjp(lambda *inputs: (plain(*inputs), inputs), lambda inputs, change: jax.vjp(plain, *inputs)[1]({} * change))
"""


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "my net").mkdir()
    (folder / "net.py").write_text(MODEL)
    (tmp_path / "examples.py").write_text(EXAMPLES)
    return folder


def test_attention_in_a_loop_is_patched_only_if_its_backward_pass_is_right(model, tmp_path):
    examples, cpu = tmp_path / "examples.py", find_target("cpu")
    found = api.profile(model, target="tpu-v5e", examples=examples, train=True)
    (spot,) = (spot for spot in found.hot_spots if spot.kind == "attention")  # The other clips its gradient.
    assert (spot.calls, spot.coverage.describe()) == (3, "any batch, length 128..256")
    assert "jnp.tri(length, length, 0, bool)" in spot.source

    def checked_with(factor):
        kernel = PatchKernel(spot, "0", spot.source + WITH_GRADIENT.format(factor), spot.coverage, has_backward=True)
        return check_patch([kernel], find_model(model, examples, 1, train=True), cpu)

    assert checked_with(1).checks[0].startswith("losses match")
    assert "a kernel's output or gradient moves" in checked_with(1.01).reason  # The model's own gradient hardly does.


def test_weights_that_are_bound_to_a_function_are_trained():
    def loss(layer, x, factor):
        return factor * layer(x).sum()

    layer, x = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), np.ones((1, 2))
    for bound in types.MethodType(loss, layer), functools.partial(loss, layer, factor=5):
        loaded = loading._as_function_of_arrays(loading._unbound(loading._Example(bound, (x,), {"factor": 2})), True)
        assert loaded.parameters == [0, 1] and loaded.forward(*loaded.arrays)[0] == loss(layer, x, 2)


def test_a_backward_pass_with_a_mask_reaches_a_device(tmp_path, monkeypatch):
    masked = jax.custom_vjp(jax.numpy.multiply)
    masked.defvjp(lambda *inputs: jax.vjp(jax.numpy.multiply, *inputs), lambda pull_back, change: pull_back(change))
    arrays, platform = [np.ones(2, "f"), np.array([True, False])], find_target("cpu").platform
    monkeypatch.chdir(tmp_path)
    programs.write("timed", programs.trace(jax.grad(lambda *inputs: masked(*inputs).sum()), arrays, platform))
    (gradient,) = jaxpr_as_fun(programs.read(tmp_path, "timed", platform))(*arrays)
    assert gradient.tolist() == [1, 0]


def test_checking_a_patch_writes_through_no_linked_folder(model, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/linked").symlink_to(model)
    _write_patched_copy(tmp_path / "project", tmp_path / "copy", {"linked/net.py": b"patched"})
    assert (model / "net.py").read_text() == MODEL and (tmp_path / "copy/linked/net.py").read_text() == "patched"


def test_what_cannot_be_trained_or_patched_is_refused(model, tmp_path):
    options = {"target": "tpu-v5e", "examples": tmp_path / "examples.py", "train": True}
    with pytest.raises(api.InputError, match="needs a loss"):
        api.profile(model, example=2, **options)
    (model / "__init__.py").touch()
    with pytest.raises(api.InputError, match="is a package"):
        api.profile(model, **options)
    options["examples"].write_text("import torch")
    with pytest.raises(api.InputError, match="maxagent migrate"):
        api.profile(model, **options)
