"""The emitted layers under qwix, which is what Tunix uses for LoRA and quantisation."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from parity import support

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Layers(support.Module):
    def __init__(self, rngs):
        self.linear = support.Linear(4, 4, rngs=rngs)
        self.bilinear = support.Bilinear(4, 4, 3, rngs=rngs)
        self.packed = support.MultiheadAttention(4, 2, batch_first=True, rngs=rngs)
        self.separate = support.MultiheadAttention(4, 2, kdim=2, vdim=2, rngs=rngs)
        self.cell = support.GRUCell(4, 4, rngs=rngs)
        self.lstm = support.LSTM(4, 4, proj_size=2, rngs=rngs)
        self.conv = support.Conv2d(2, 3, 2, stride=(1, 2), padding=1, rngs=rngs)
        self.grouped = support.Conv1d(4, 6, 2, dilation=2, groups=2, rngs=rngs)
        self.transposed = support.ConvTranspose2d(2, 2, (2, 3), 2, (1, 0), (0, 1), rngs=rngs)
        self.grouped_transposed = support.ConvTranspose1d(4, 6, 2, 2, groups=2, dilation=2, rngs=rngs)

    def __call__(self, x):
        return [
            self.linear(x),
            self.bilinear(x, x),
            self.packed(x, x[:, :3], x[:, 1:])[0],
            self.separate(x, x[..., :2], x[..., 2:])[0],
            self.cell(x[0], x[1]),
            self.lstm(x)[0],
            self.conv(x),
            self.grouped(x),
            self.transposed(x),
            self.grouped_transposed(x),
        ]


X = jnp.asarray(np.random.default_rng(0).normal(size=(2, 4, 4)), jnp.float32)
call = nnx.jit(lambda model: model(X))


@pytest.fixture(scope="module")
def model():
    return Layers(nnx.Rngs(0))


@pytest.fixture(scope="module")
def weights(model):
    return {name for name, parameter in model.named_parameters() if parameter.ndim > 1}


def arrays(model, kind):
    return {".".join(path): np.asarray(value[...]) for path, value in nnx.to_flat_state(nnx.state(model, kind))}


def test_lora_adapts_every_weight_and_only_the_adapters_train(model, weights):
    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=4)
    adapted = nnx.jit(lambda model: qwix.apply_lora_to_model(model, provider, X, rngs=nnx.Rngs(1)))(model)
    assert arrays(adapted, nnx.LoRAParam).keys() == {f"{name}_lora_{part}" for name in weights for part in "ab"}

    @nnx.jit
    def step(adapted, optimizer):
        def loss(adapted):
            outputs = adapted(X)
            return sum(jnp.square(output).sum() for output in outputs), outputs

        grads, outputs = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)(adapted)
        optimizer.update(adapted, grads)
        return outputs

    before = arrays(adapted, nnx.Param)
    outputs = step(adapted, nnx.Optimizer(adapted, optax.sgd(0.1), wrt=nnx.LoRAParam))
    for output, expected in zip(outputs, call(model), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-5)
    moved = {name for name, value in arrays(adapted, nnx.Param).items() if not np.array_equal(value, before[name])}
    assert moved == {f"{name}_lora_b" for name in weights}  # The first factor has no gradient while the second is zero.


def test_quantisation_stores_every_weight_in_int8(model, weights):
    provider = qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")])
    quantised = nnx.jit(lambda model: qwix.quantize_model(model, provider, X))(model)
    stored = {name for name, value in arrays(quantised, nnx.Param).items() if value.dtype == np.int8}
    assert stored == {f"{name}.array.qvalue" for name in weights}
    for output, expected in zip(call(quantised), call(model), strict=True):
        np.testing.assert_allclose(output, expected, atol=0.05)
