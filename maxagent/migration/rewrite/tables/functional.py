"""`torch.nn.functional` and `torch.nn.utils`."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import equals, has_axes
from maxagent.migration.rewrite.tables.rule import CallFacts, Rename, Row, Rule

# PyTorch's names, and the name in `jax.nn`.
_IN_JAX = {
    "F.relu relu": "relu",
    "F.selu torch.selu": "selu",
    "F.silu": "silu",
    "F.mish": "mish",
    "F.sigmoid sigmoid torch.special.expit": "sigmoid",
    "F.logsigmoid": "log_sigmoid",
    "F.hardswish": "hard_swish",
    "F.hardsigmoid": "hard_sigmoid",
    "F.softsign": "soft_sign",
}
# `torch` has these with the same parameters. Its other namesakes, such as `torch.instance_norm`, differ in them.
_ALSO_IN_TORCH = (
    "hardshrink threshold prelu bilinear layer_norm rms_norm group_norm pixel_shuffle pixel_unshuffle channel_shuffle "
    "cosine_similarity pairwise_distance"
)
_IN_SUPPORT = (
    "relu6 leaky_relu hardtanh softshrink tanhshrink gumbel_softmax linear embedding batch_norm instance_norm "
    "local_response_norm normalize pad interpolate grid_sample affine_grid unfold fold dropout "
    "scaled_dot_product_attention one_hot mse_loss l1_loss smooth_l1_loss huber_loss nll_loss cross_entropy "
    "binary_cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss soft_margin_loss kl_div "
    "margin_ranking_loss hinge_embedding_loss cosine_embedding_loss triplet_margin_loss"
)
_POOLS = "max_pool max_unpool avg_pool lp_pool adaptive_avg_pool adaptive_max_pool"
_RANKS = (1, 2, 3)
_TUPLES = {"_single": 1, "_pair": 2, "_triple": 3, "_quadruple": 4}


def _suits_jax_softmax_once_cast(call: CallFacts) -> bool:
    """Return whether `jax.nn.softmax` will do.

    To it, None means all axes, a 0-d array has none, and 16 bits are rounded at every step.
    """
    return _is_given(call, "dim") and _is_given(call, "dtype") and has_axes(call)


def _is_given(call: CallFacts, parameter: str) -> bool:
    return call.code[parameter] != "None" and not call.has_tag(parameter, tag.NONE)


def _softmax(names: str, function: str, sign: str = "") -> list[Row]:
    """Return the rows for an operator that is `function` of its input, or with a `sign` of its negation."""
    once_cast = f"jax.nn.{function}(({sign}input).astype(dtype), axis=dim)"
    return [
        Rule(names, "input, dim=..., *, _stacklevel=3", f"support.{function}({sign}input, dim)"),
        Rule(names, "input, dim, *, dtype", once_cast, when=_suits_jax_softmax_once_cast),
        Rule(names, "input, dim=None, *, dtype", f"support.{function}({sign}input, dim, dtype)"),
    ]


def _softmax_with_positional_dtype(name: str) -> list[Row]:
    return [
        Rule(name, "input, dim, dtype", f"support.{name}(input, dim, dtype)"),
        Rule(f"F.{name}", "input, dim, _stacklevel, dtype=...", f"support.{name}(input, dim, dtype)"),
    ]


FUNCTIONAL: list[Row] = [
    Rule(
        "F.sigmoid sigmoid torch.special.expit",
        "input",
        "jax.scipy.special.expit(input)",
        when=lambda call: call.may_hold_integers("input"),
    ),
    *(Rule(names, "input, inplace=False", f"jax.nn.{function}(input)") for names, function in _IN_JAX.items()),
    Rule("F.tanh", "input", "jnp.tanh(input)"),
    Rule("F.elu", "input, alpha=..., inplace=False", "jax.nn.elu(input, alpha)"),
    Rule("F.celu torch.celu", "input, alpha=..., inplace=False", "jax.nn.celu(input, alpha)"),
    Rule("F.glu", "input, dim=...", "jax.nn.glu(input, axis=dim)"),
    Rule("F.gelu", "input", "jax.nn.gelu(input, approximate=False)"),
    Rule("F.gelu", "input, approximate", "jax.nn.gelu(input, approximate=True)", when=equals("approximate", "'tanh'")),
    Rename("F.gelu", "gelu"),
    Rule("F.softplus", "input", "jax.nn.softplus(input)"),
    Rename("F.softplus", "softplus"),
    *_softmax("F.softmax softmax torch.special.softmax", "softmax"),
    *_softmax("F.log_softmax log_softmax torch.special.log_softmax", "log_softmax"),
    *_softmax("F.softmin", "softmax", sign="-"),
    *_softmax_with_positional_dtype("softmax"),
    *_softmax_with_positional_dtype("log_softmax"),
    *(Rename(f"F.{name} torch.{name}", name) for name in _ALSO_IN_TORCH.split()),
    *(Rename(f"F.{name}", name) for name in _IN_SUPPORT.split()),
    Rename("F.multi_head_attention_forward", "multi_head_attention_forward", returns=tag.TENSORS),
    Rename("F.upsample F.upsample_nearest", "interpolate"),
    Rename("F.upsample_bilinear", "interpolate", "mode='bilinear', align_corners=True"),
    *(Rename(f"F.{name}{rank}d torch.{name}{rank}d", name) for name in ("conv", "conv_transpose") for rank in _RANKS),
    Rename("torch.adaptive_max_pool1d", "adaptive_max_pool", "return_indices=True, rank=1", returns=tag.TENSORS),
    *(
        Rename(f"F.{name}{rank}d torch.{name}{rank}d", name, f"rank={rank}")
        for name in _POOLS.split()
        for rank in _RANKS
    ),
    *(Rename(f"F.dropout{rank}d", "dropout", f"rank={rank}") for rank in _RANKS),
    *(
        Rule(f"nn.utils.{name}", "x", f"support.per_axis(x, {rank})", returns=tag.SEQUENCE)
        for name, rank in _TUPLES.items()
    ),
    Rule("timm.layers.to_2tuple timm.models.layers.to_2tuple", "x", "support.per_axis(x, 2)", returns=tag.SEQUENCE),
    Rule("nn.utils._ntuple", "n", "lambda size: support.per_axis(size, n)", returns=tag.OTHER),
    Rule("F._Reduction.get_enum", "reduction", "('none', 'mean', 'sum').index(reduction)", returns=tag.INT),
    Rename("nn.utils.parametrize.register_parametrization", "register_parametrization", returns=tag.MODULE),
    Rename("nn.utils.parametrize.is_parametrized", "is_parametrized", returns=tag.OTHER),
    Rename("nn.utils.weight_norm", "weight_norm", returns=tag.MODULE),
    Rename("nn.utils.spectral_norm", "spectral_norm", returns=tag.MODULE),
    Rename("nn.utils.rnn.pack_padded_sequence", "pack_padded_sequence", returns=tag.OTHER),
    Rename("nn.utils.rnn.pad_packed_sequence", "pad_packed_sequence", returns=tag.TENSORS),
    Rename("nn.utils.rnn.pad_sequence", "pad_sequence"),
    Rename("F.ctc_loss", "ctc_loss"),
    Rename("nn.utils.parametrizations.weight_norm", "parametrized_weight_norm", returns=tag.MODULE),
]
