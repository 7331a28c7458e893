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
SUFFIXES = ("", "_lora_a", "_lora_b")
call = nnx.jit(lambda model: model(X))


@pytest.fixture(scope="module")
def model():
    return Layers(nnx.Rngs(0))


@pytest.fixture(scope="module")
def weights(model):
    return {name for name, parameter in model.named_parameters() if parameter.ndim > 1}


def arrays(model, kind):
    return {".".join(path): np.asarray(value[...]) for path, value in nnx.to_flat_state(nnx.state(model, kind))}


@pytest.fixture(scope="module")
def adapted(model):
    rules = [qwix.LoraRule(module_path="grouped.*|packed", rank=3, alpha=1), qwix.LoraRule(rank=2, alpha=4)]
    return nnx.jit(lambda model: qwix.apply_lora_to_model(model, qwix.LoraProvider(rules), X, rngs=nnx.Rngs(1)))(model)


def trained(adapted):
    """The model, with adapters that are no longer zero."""
    random = np.random.default_rng(0)
    for key, variable in adapted.state_dict().items():
        if key.endswith("lora_b"):
            variable.set_value(jnp.asarray(random.normal(0, 0.3, variable.shape).astype(variable.dtype)))
    return adapted


def test_lora_adapts_every_weight_and_only_the_adapters_train(model, weights, adapted):
    adapted = nnx.clone(adapted)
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


def test_the_merged_weights_give_the_adapted_outputs_in_every_layer(model, adapted):
    adapted, merged = trained(nnx.clone(adapted)), nnx.clone(model)
    structure, before = nnx.graphdef(adapted), arrays(adapted, nnx.Param)
    merged.load_state_dict(support.state_dict(adapted))
    for output, expected, base in zip(call(merged), call(adapted), call(model), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-5)
        assert np.abs(output - base).max() > 1e-2
    assert nnx.graphdef(adapted) == structure
    np.testing.assert_equal(arrays(adapted, nnx.Param), before)


class Custom(support.Module):
    """A square weight, whose adapter's shapes do not show which way round it is used."""

    def __init__(self, forward, dtype=jnp.float32):
        self.forward = forward
        self.weight = nnx.Param(jnp.asarray(np.random.default_rng(1).normal(size=(4, 4)).astype(dtype)))
        self.fc = support.Linear(4, 4, dtype=dtype, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.forward(self, x)


def with_lora(model, **options):
    provider = qwix.LoraProvider(rank=2, alpha=3, **options)
    return trained(qwix.apply_lora_to_model(model, provider, X, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (lambda self, x: jnp.dot(x, self.weight[...]), {}),
        (lambda self, x: x @ self.weight[...], {"disable_jit": True}),
        (lambda self, x: jnp.einsum("btd,dk->btk", x, self.weight[...]), {}),
        (lambda self, x: jnp.einsum("btd,kd->btk", x, self.weight[...]), {}),
        (lambda self, x: jnp.einsum("btd,td->bt", x, self.weight[...]), {}),
        (lambda self, x: self.fc(self.fc(x)), {}),
        (lambda self, x: self.fc(x) if self.training else x, {}),
        (lambda self, x: self.fc(x), {"weight_qtype": "int4"}),
    ],
    ids=["dot", "matmul", "einsum", "einsum transposed", "einsum with a batch", "twice", "only in training", "QLoRA"],
)
def test_adapters_are_merged_as_the_model_uses_them(forward, options):
    adapted, merged = with_lora(Custom(forward), **options), Custom(forward)
    merged.load_state_dict(support.state_dict(adapted))
    np.testing.assert_allclose(merged(X), adapted(X), atol=1e-5)
    assert np.abs(merged(X) - Custom(forward)(X)).max() > 1e-2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(x) + self.fc.weight[...].T,
        lambda self, x: self.fc(x) + jnp.einsum("btd,kd->btk", x, self.fc.weight[...]),
        lambda self, x: support.linear(x, self.weight) + self.weight[0],
        lambda self, x: support.linear(x, 2 * self.weight[...]),
    ],
    ids=["transposed too", "without the adapter too", "as a table too", "scaled"],
)
def test_a_weight_that_no_merge_can_stand_for_is_refused(forward):
    with pytest.raises(ValueError, match="weight is used in some way besides"):
        support.state_dict(with_lora(Custom(forward)))


def test_a_merge_in_bfloat16_rounds_only_once():
    adapted = with_lora(Custom(lambda self, x: self.fc(x), jnp.bfloat16))
    base, first, second = (np.asarray(adapted.state_dict()[f"fc.weight{end}"][...], np.float32) for end in SUFFIXES)
    merged = support.state_dict(adapted)["fc.weight"]
    assert merged.dtype == jnp.bfloat16
    np.testing.assert_array_equal(merged, (base + 1.5 * (first @ second).T).astype(jnp.bfloat16))


def test_an_adapter_unties_its_weight():
    model = Custom(lambda self, x: self.fc(x + self.weight[...]))
    model.weight = model.fc.weight
    with pytest.warns(UserWarning, match="fc.weight was tied to weight"):
        state = support.state_dict(adapted := with_lora(model))
    merged = Custom(model.forward)
    merged.load_state_dict(state)
    np.testing.assert_allclose(merged(X), adapted(X), atol=1e-5)
    assert adapted.weight is adapted.fc.weight


def test_alpha_is_never_guessed():
    adapted = with_lora(Custom(lambda self, x: self.fc(x)))
    with pytest.raises(ValueError, match="alpha of the adapters in Linear is unknown"):
        support.state_dict(adapted.fc)
    with pytest.raises(ValueError, match=r"alpha of fc\.weight's adapter is unknown"):
        support.state_dict(with_lora(adapted, module_path="another"))


def test_a_model_that_cannot_be_traced_has_its_linear_layers_merged_with_a_warning():
    merged = Custom(lambda self, x: self.fc(x) if x.any() else x)
    with pytest.warns(UserWarning, match="cannot be traced"):
        state = support.state_dict(adapted := with_lora(merged))
    merged.load_state_dict(state)
    np.testing.assert_allclose(merged(X), adapted(X), atol=1e-5)
