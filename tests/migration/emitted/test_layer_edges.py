"""Layers and `torch.nn.functional` on the inputs that random floats never give."""

import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from parity import HEADER, Snippet, rewrite, support

from maxagent.migration import support_library


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "evals" / "migration" / "torch_suite")
    return importlib.import_module


def test_a_slice_of_pytorchs_module_suite_agrees(suite):
    modules, names = suite("modules"), ("nn.BCELoss", "nn.NLLLoss", "nn.Embedding", "nn.AdaptiveMaxPool1d")
    records = [record for name in names for record in modules.run_module(name, 1, 0, (torch.bfloat16, torch.float64))]
    assert [record for record in records if record.kind in suite("tally").FAULTS] == []
    assert {record.kind for record in records} >= {modules.Kind.AGREES, modules.Kind.BAD_INDEX_CAUGHT}


EDGES = {
    "softshrink on its border": "F.softshrink(x, 1.0)",
    "hinges at zero": "F.margin_ranking_loss(x, x * 0, x * 0 + 1, margin=1.0)",
    "pooling zeros and ties": "F.lp_pool1d(x, 2, 2), F.adaptive_max_pool1d(x, 2, True)",
    "unpooling repeats": "F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1)",
    "circular padding that crops": "F.pad(x, (-1, 2), 'circular')",
    "sampling on the border": "[F.grid_sample(x[None], x.view(1, 2, 3, 2), mode, 'border', True) for mode in ('bilinear', 'bicubic')]",
    "a softmax along None": "F.softmax(x, dim=None)",
    "embeddings that are renormalised": "F.embedding(torch.tensor([1, 1]), x[0].clone(), None, 1.0, 2.0, True)",
    "integers": "F.relu6(x.long()), F.hardtanh(x.long()), x.long().sigmoid(), F.avg_pool1d(x.long(), 2)",
    "bytes": "F.interpolate((x[None].abs() * 99).byte(), (3, 9), mode='bicubic')",
}


@pytest.mark.parametrize("expression", EDGES.values(), ids=EDGES)
def test_values_and_gradients_at_zeros_ties_and_borders(suite, expression):
    compare = suite("compare")
    x = torch.tensor([[[0.0, 0, 1, 1, -1, 2], [2, 2, -1, 0.5, 0, 0]]])
    outcome = compare.check(compare.Program(f"def f(x):\n    return {expression}\n"), [x])
    assert outcome == compare.Outcome(compare.Kind.AGREES)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_that_is_no_class_gives_nan_in_the_loss_and_its_gradient(label):
    loss, grad = jax.jit(jax.value_and_grad(support.cross_entropy))(jnp.zeros((3, 4)), jnp.array([label, 1, 3]))
    assert np.isnan(loss)
    assert np.isnan(grad[0]).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_bias_gets_the_whole_sum_of_its_gradient(dtype):
    image, kernel = jnp.ones((2, 1, 64, 64), dtype), jnp.ones((2, 1, 1, 1), dtype)
    grad = jax.jit(jax.grad(lambda bias: support.conv(image, kernel, bias).astype(float).sum()))(jnp.zeros(2, dtype))
    assert grad.tolist() == [8192, 8192]


def test_a_softmax_without_an_axis_does_not_keep_the_examples():
    snippet = Snippet("def f(x):\n    return F.softmax(x)\n")
    with pytest.warns(UserWarning, match="Implicit dimension"):
        snippet.torch["f"](torch.zeros(2, 4))
    assert snippet.migrated()["f"](jnp.zeros((2, 4, 1))).ravel().tolist() == [0.5] * 8


def test_layers_take_every_option_that_is_on_by_default():
    """An option that a layer lacks is dropped where it is switched off, which must then be its default."""
    lacking = [
        (name, option.name)
        for name in support_library.layer_names()
        if hasattr(torch.nn, name)
        for option in inspect.signature(getattr(torch.nn, name).__init__).parameters.values()
        if option.default and option.default is not option.empty
        if option.name not in inspect.signature(getattr(support, name).__init__).parameters
    ]
    assert lacking == []


def test_a_namesake_with_other_parameters_is_marked():
    assert "TODO(migration)" in rewrite(f"{HEADER}def f(x, y):\n    return torch.kl_div(x, y, 0)\n")


@pytest.mark.parametrize(
    ("call", "valid"),
    [
        (lambda: support.mse_loss(jnp.ones(2), jnp.ones(2), reduction="typo"), "'none', 'mean' or 'sum'"),
        (lambda: support.pad(jnp.ones(2), (1, 1), "typo"), "'constant', 'reflect', 'replicate', 'circular'"),
        (lambda: support.calculate_gain("typo"), "'selu', 'leaky_relu'"),
        (lambda: support.init_kaiming_normal(jnp.ones((2, 2)), mode="typo"), "'fan_in', 'fan_out'"),
        (lambda: support.RNNCell(1, 1, nonlinearity="typo"), "'tanh', 'relu'"),
    ],
)
def test_a_refused_option_lists_the_valid_ones(call, valid):
    with pytest.raises(ValueError, match=f"'typo'.*{valid}"):
        call()
