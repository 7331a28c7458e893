"""The support library's layers in bfloat16, against PyTorch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import Snippet, support

from maxagent.migration.worker.torch.tensors import to_numpy
from maxagent.migration.worker.torch.weights import perturb


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        ("AvgPool2d(16)", "layer(x + 2)"),
        ("LPPool2d(2, 16)", "layer(x + 2)"),
        ("Upsample(scale_factor=1.7, mode='bilinear')", "layer(x)"),
        ("BatchNorm2d(4)", "layer(x + 20)"),
        ("LSTM(32, 32)", "layer(x[0])[0]"),
        ("Identity()", "F.layer_norm(x, (32,), torch.ones(32), torch.ones(32))"),
        ("Identity()", "F.scaled_dot_product_attention(x * 4, x.flip(2) * 4, x, torch.zeros(32, 32))"),
        ("Identity()", "F.gumbel_softmax(torch.eye(32, dtype=x.dtype) * 64, hard=True)"),
    ],
)
def test_support_layers_lose_no_more_in_bfloat16_than_pytorchs(layer, call):
    snippet = Snippet(f"def build():\n    return nn.{layer}\ndef call(layer, x):\n    return {call}\n")
    torch.manual_seed(0)
    original, x = snippet.torch["build"]().eval(), torch.randn(2, 4, 32, 32)
    perturb(original, constants=True)
    weights = {key: to_numpy(value) for key, value in original.state_dict().items()}
    exact = to_numpy(snippet.torch["call"](original, x))
    theirs = to_numpy(snippet.torch["call"](original.bfloat16(), x.bfloat16()))

    migrated = snippet.migrated()
    model = support.cast_module(migrated["build"]().eval(), jnp.bfloat16)
    support.load_state_dict(model, weights)
    graph, state = nnx.split(model)

    def run(state, x, key):
        draws = {"rngs": nnx.Rngs(key)} if "gumbel" in call else {}
        return migrated["call"](nnx.merge(graph, state), x, **draws)

    strictly = jax.jit(run, compiler_options={"xla_allow_excess_precision": False})
    ours = strictly(state, x.numpy().astype(jnp.bfloat16), jax.random.key(0))
    assert ours.dtype == jnp.bfloat16
    assert np.linalg.norm(np.asarray(ours, np.float32) - exact) <= 1.3 * np.linalg.norm(theirs - exact)
