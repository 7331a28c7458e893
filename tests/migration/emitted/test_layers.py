import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import Snippet, check_model, standard_inputs, support
from safetensors.numpy import save_file

from maxagent.migration import support_library

INPUTS = standard_inputs()
BY_RANK = {1: "image[:, :, 0]", 2: "image", 3: "volume"}
RANKED = (
    "Conv{}d(4, 6, 3, 2, 1, groups=2); Conv{}d(4, 2, 2, padding='same', padding_mode='reflect', bias=False); "
    "ConvTranspose{}d(4, 6, 3, 2, 1, 1, 2); BatchNorm{}d(4, momentum=0.3); InstanceNorm{}d(4); "
    "InstanceNorm{}d(4, affine=True, track_running_stats=True); MaxPool{}d(3, 2, 1, ceil_mode=True); AvgPool{}d(2); "
    "LPPool{}d(2, 2); AdaptiveAvgPool{}d(3); AdaptiveMaxPool{}d(2); Dropout{}d(0); ConstantPad{}d(1, 2.0); "
    "ZeroPad{}d(2); ReflectionPad{}d(2); ReplicationPad{}d(1); CircularPad{}d(1)"
)
LAYERS = {
    "x": "Linear(4, 5); Linear(4, 2, bias=False); Identity(3); DataParallel(nn.Linear(4, 2)); LayerNorm((3, 4), 1e-3); LayerNorm(4, bias=False); "
    "RMSNorm(4); ReLU(True); ReLU6(); SELU(); SiLU(); Mish(); Sigmoid(); Tanh(); Hardswish(); Hardsigmoid(); "
    "LogSigmoid(); Softsign(); Tanhshrink(); GELU(); GELU('tanh'); LeakyReLU(0.2, inplace=True); ELU(2.0); CELU(2.0); "
    "GLU(); Softplus(2); Hardtanh(0, 1); Hardshrink(); Softshrink(); Threshold(0.5, 2); Softmax(); Softmin(1); "
    "LogSoftmax(dim=-1); PReLU(3); RReLU(0.2, 0.2); Dropout(0); AlphaDropout(0); Flatten(); Unflatten(2, (2, 2)); "
    "RNN(4, 5, 2, 'relu'); GRU(4, 5, 2, batch_first=True, bidirectional=True); LSTM(4, 5, bias=False, proj_size=2); "
    "TransformerEncoderLayer(4, 2, 8, 0.0, 'gelu', norm_first=True); utils.weight_norm(nn.Linear(4, 3)); "
    "utils.spectral_norm(nn.ConvTranspose1d(3, 2, 2)); Sequential(nn.Linear(4, 3), nn.Sequential()); "
    "TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2, nn.LayerNorm(4))",
    "image": "GroupNorm(2, 4, bias=False); LocalResponseNorm(3); Softmax2d(); Upsample(scale_factor=2, mode='bilinear'); "
    "UpsamplingNearest2d(size=9); UpsamplingBilinear2d(scale_factor=2); PixelShuffle(2); ChannelShuffle(2); "
    "Unfold(2, stride=2); BatchNorm2d(4, momentum=None, affine=False); BatchNorm2d(4, track_running_stats=False); "
    "SyncBatchNorm(4)",
    "image[:, :, 1:]": "PixelUnshuffle(2)",
    "image[:, :, 0]": "Fold((3, 4), 2)",
    "m": "RNNCell(4, 3); GRUCell(4, 3); LSTMCell(4, 3); LSTM(4, 2, 2, bidirectional=True)",
    "x, (y[:1], p[:1])": "LSTM(4, 4)",
    "i": "Embedding(3, 5, padding_idx=1); Embedding.from_pretrained(torch.eye(3))",
    "x, y": "Bilinear(4, 4, 2); CosineSimilarity(); PairwiseDistance(); MSELoss(reduce=False); L1Loss(); "
    "SmoothL1Loss(beta=0.3); HuberLoss(); SoftMarginLoss(); HingeEmbeddingLoss(); "
    "TransformerDecoderLayer(4, 2, 8, 0.0); Transformer(4, 2, 1, 2, 8, 0.0); "
    "TransformerDecoder(nn.TransformerDecoderLayer(4, 1, 8, 0.0), 2)",
    "p, p.flip(0)": "BCELoss(torch.ones(4) / 2); BCEWithLogitsLoss(pos_weight=torch.arange(4.0)); KLDivLoss(reduction='sum')",
    "x.transpose(0, 1), i[0, :2, :2], k[:2] + 1, k[1:]": "CTCLoss(3, zero_infinity=True)",
    "m, p[0]": "MultiLabelSoftMarginLoss()",
    "m, k": "NLLLoss(ignore_index=0); CrossEntropyLoss(torch.arange(1.0, 5), label_smoothing=0.2)",
    "m, x[0], v[:3].sign()": "CosineEmbeddingLoss(0.1)",
    "x, y, p": "MarginRankingLoss(0.5); TripletMarginLoss(); MultiheadAttention(4, 2, batch_first=True); "
    "MultiheadAttention(4, 2, bias=False, add_bias_kv=True, add_zero_attn=True)",
    "x, y[..., :3], p[..., :2], b[0, :, :2] & b[1, :, :2] & b[0, :, 2:]": "MultiheadAttention(4, 2, kdim=3, vdim=2)",
    **{f"{BY_RANK[rank]},": RANKED.replace("{}", str(rank)) for rank in BY_RANK},
    **{
        f"*F.max_pool{rank}d({BY_RANK[rank]}[..., :4], 1, return_indices=True)": f"MaxUnpool{rank}d(1)"
        for rank in BY_RANK
    },
}
CASES = [(layer, inputs) for inputs, layers in LAYERS.items() for layer in layers.split("; ")]


@pytest.mark.parametrize(("layer", "inputs"), CASES, ids=[layer for layer, _ in CASES])
def test_layer_equals_pytorchs(layer, inputs):
    given = eval(f"[{inputs}]", {"F": torch.nn.functional}, INPUTS)
    has_modes = re.search("BatchNorm|InstanceNorm|Dropout|RReLU|spectral_norm", layer)
    check_model(f"def build():\n    return nn.{layer}\n", *given, modes=(False, True) if has_modes else (True,))


def test_every_layer_is_tested():
    tested = {re.match(r"\w+", layer)[0] for layer, _ in CASES}
    elsewhere = {"Module", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict", "Rearrange", "Reduce"}
    elsewhere.add("DistributedDataParallel")  # In test_training.py.
    elsewhere.add("ParametrizationList")  # In test_patterns.py.
    public = {name for name in support_library.layer_names() if not name.startswith("_") and not name.endswith("Base")}
    assert public - tested - elsewhere == set()


@pytest.mark.parametrize(
    "layer",
    [
        "Linear(90, 70)",
        "Conv2d(8, 30, 5)",
        "ConvTranspose2d(8, 30, 5)",
        "Embedding(90, 70)",
        "GRU(50, 40)",
        "MultiheadAttention(64, 4)",
    ],
)
def test_fresh_weights_have_pytorchs_scale(layer):
    snippet = Snippet(f"def build():\n    return nn.{layer}\n")
    torch.manual_seed(0)
    expected = snippet.torch["build"]().state_dict()
    actual = snippet.migrated()["build"](rngs=nnx.Rngs(0)).state_dict()
    assert list(actual) == list(expected)
    for key, weight in expected.items():
        assert float(actual[key][...].std()) == pytest.approx(
            float(weight.std()), rel=0.3 if weight.ndim == 1 else 0.05
        )


def test_layers_built_without_a_stream_differ_and_seeded_ones_repeat():
    assert not np.array_equal(support.Linear(4, 4).weight[...], support.Linear(4, 4).weight[...])
    assert np.array_equal(*(support.Linear(4, 4, rngs=nnx.Rngs(1)).weight[...] for _ in range(2)))


def test_dropout_masks_differ_between_calls_and_between_copies():
    layer = support.Dropout(rngs=nnx.Rngs(0))
    layers = [layer, copy.deepcopy(layer), copy.deepcopy(layer)]
    call = nnx.jit(lambda layer: layer(jnp.ones(64)))
    assert len({call(layer).tobytes() for layer in layers for _ in range(2)}) == 6


def test_eval_returns_the_model_and_reaches_every_layer():
    model = support.Sequential(support.ModuleDict({"inner": support.Dropout()}))
    assert model.eval() is model
    assert [module.training for module in model.modules()] == [False] * 3


def test_weights_load_from_safetensors_under_one_name_of_a_tie(tmp_path):
    model = support.Sequential(support.Linear(2, 2, bias=False), support.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    save_file({"1.weight": np.eye(2, dtype=np.float32) * 3}, tmp_path / "my weights.safetensors")
    support.load_state_dict(model, tmp_path / "my weights.safetensors")
    assert model(jnp.ones(2)).tolist() == [9, 9]
    assert len(jax.tree.leaves(nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))) == 1


def test_weights_that_do_not_fit_are_named_and_nothing_is_loaded():
    model = support.Sequential(support.Linear(2, 3), support.Linear(3, 1))
    before = model[0].bias[...]
    state = {"0.weight": np.zeros((2, 3)), "0.bias": np.zeros(3), "1.weight": np.zeros((1, 3)), "extra": np.zeros(1)}
    with pytest.raises(ValueError, match=r"(?s)0.weight has shape \(2, 3\).*1.bias is missing.*extra is not in"):
        support.load_state_dict(model, state)
    assert np.array_equal(model[0].bias[...], before)
