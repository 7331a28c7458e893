"""Scaled dot-product attention, and the multi-head layer around it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_float32, autocast_low
from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.dropout import dropout
from maxagent.migration.emitted.support.nn.initialisers import init_xavier_normal, init_xavier_uniform, init_zeros
from maxagent.migration.emitted.support.nn.linear import Linear, _is_under_qwix, linear


def _attention_scores(query: jax.Array, key: jax.Array, scale: Any = None, is_causal: bool = False) -> jax.Array:
    """The scores `[..., queries, keys]`, in float32 at least, since the softmax magnifies their error."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    if query.dtype == dtype and not is_causal:
        # Scaled last, a score would be fused with the softmax's subtraction, and the largest would not give 0.
        return jnp.matmul(query * scale, key.mT)
    scores = jnp.matmul(query, key.mT, preferred_element_type=dtype) * scale
    return jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf) if is_causal else scores


def _softmax_or_zeros(scores: jax.Array) -> jax.Array:
    """The softmax along the last axis, with zeros for a row that is all -inf."""
    largest = scores.max(axis=-1, keepdims=True, initial=-jnp.inf)
    sees_nothing = jnp.isneginf(largest)
    powers = jnp.exp(scores - jnp.where(sees_nothing, 0, largest))
    return powers / jnp.where(sees_nothing, 1, powers.sum(axis=-1, keepdims=True))


def _attention_weights(softmax: Callable[[jax.Array], jax.Array], scores: jax.Array) -> jax.Array:
    """`softmax(scores)`, whose gradient is zero and not rounding noise where one score takes all weight."""
    function = jax.custom_jvp(lambda scores: softmax(scores))
    function.defjvps(lambda change, weights, _: weights * (change - (weights * change).sum(axis=-1, keepdims=True)))
    return function(scores)


@_autocasts(autocast_low)
def scaled_dot_product_attention(
    query: jax.Array,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    rngs: nnx.Rngs | None = None,
) -> jax.Array:
    """Attention on `[..., heads, length, size]`. A mask is added, or is true where a query may look."""
    if enable_gqa:
        key, value = (jnp.repeat(array, query.shape[-3] // array.shape[-3], axis=-3) for array in (key, value))
    scores = _attention_scores(query, key, scale, is_causal)
    if attn_mask is not None:
        scores = jnp.where(attn_mask[...], scores, -jnp.inf) if attn_mask.dtype == bool else scores + attn_mask
    weights = _attention_weights(_softmax_or_zeros, scores)
    return dropout(weights, dropout_p, rngs=rngs).astype(value.dtype) @ value


def _additive_mask(mask: Any) -> Any:
    """A mask to add to the scores. Here a boolean mask is true where a query may not look."""
    return jnp.where(mask[...], -jnp.inf, 0) if mask.dtype == bool else mask[...]


def multi_head_attention_forward(
    query: jax.Array,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Any,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    rngs: nnx.Rngs | None = None,
) -> tuple[jax.Array, Any]:
    """Attention with its projections, on `[length, batch, features]` or `[length, features]`.

    It returns the output and the attention weights. `is_causal` is only a hint about `attn_mask`.
    """
    _check_causal_hint(is_causal, attn_mask)
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    projected = _projected((query, key, value), separate if use_separate_proj_weight else in_proj_weight, in_proj_bias)
    for part, static in ((1, static_k), (2, static_v)):
        if static is not None:  # It is `[batch × heads, length, size]`.
            projected[part] = static.swapaxes(0, 1).reshape(static.shape[1], *projected[0].shape[1:])
    mixed, attention = _attend_by_heads(
        projected,
        num_heads,
        bias_k,
        bias_v,
        add_zero_attn,
        dropout_p if training else 0.0,
        key_padding_mask,
        attn_mask,
        need_weights,
        average_attn_weights,
        rngs,
    )
    return linear(mixed, out_proj_weight, out_proj_bias), attention


def _check_causal_hint(is_causal: bool | None, attn_mask: Any) -> None:
    if is_causal and attn_mask is None:
        raise ValueError("is_causal is only a hint about the mask. Pass one, as from generate_square_subsequent_mask.")


def _projected(inputs: tuple[jax.Array, ...], weights: Any, bias: Any) -> list[jax.Array]:
    """The projected query, key and value. `weights` is a tuple of three, or one array that stacks them."""
    weights = weights if isinstance(weights, tuple) else jnp.split(weights[...], 3)
    biases = (None,) * 3 if bias is None else jnp.split(bias[...], 3)
    return [linear(*operands) for operands in zip(inputs, weights, biases, strict=True)]


def _attend_by_heads(
    projected: list[jax.Array],
    num_heads: int,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    key_padding_mask: Any,
    attn_mask: Any,
    need_weights: bool,
    average_attn_weights: bool,
    rngs: nnx.Rngs | None,
) -> tuple[jax.Array, Any]:
    """Attention on the projected `[length, batch, features]` query, key and value, and perhaps its weights."""
    query = projected[0]
    q, k, v = (array if array.ndim == 3 else array[:, None] for array in projected)
    bias_k = autocast_low(bias_k)
    bias_v = autocast_low(bias_v)
    batch, source_length = q.shape[1], k.shape[0]
    if bias_k is not None:
        k, v = (
            jnp.concatenate([array, jnp.tile(bias[...], (1, batch, 1))]) for array, bias in ((k, bias_k), (v, bias_v))
        )
    if add_zero_attn:
        k, v = (jnp.pad(array, ((0, 1), (0, 0), (0, 0))) for array in (k, v))
    q, k, v = (
        array.reshape(array.shape[0], batch, num_heads, array.shape[-1] // num_heads).transpose(1, 2, 0, 3)
        for array in (q, k, v)
    )

    mask = jnp.zeros((1, 1, 1, source_length), q.dtype)
    if attn_mask is not None:
        per_head = (batch, num_heads) if attn_mask.ndim == 3 else ()
        mask += _additive_mask(attn_mask).reshape(*per_head, *attn_mask.shape[-2:])
    if key_padding_mask is not None:
        mask += _additive_mask(key_padding_mask).reshape(batch, 1, 1, source_length)
    mask = jnp.pad(mask, [(0, 0)] * 3 + [(0, k.shape[2] - source_length)])
    if need_weights:
        attention = dropout(_attention_weights(jax.nn.softmax, _attention_scores(q, k) + mask), dropout_p, rngs=rngs)
        mixed = attention.astype(v.dtype) @ v
        v = autocast_float32(v, "cuda")
        reported = (attention.mean(1) if average_attn_weights else attention).astype(v.dtype)
    else:
        masked = attn_mask is not None or key_padding_mask is not None
        mixed, reported = scaled_dot_product_attention(q, k, v, mask if masked else None, dropout_p, rngs=rngs), None
    output = mixed.transpose(2, 0, 1, 3).reshape(query.shape)
    return output, reported[0] if reported is not None and query.ndim == 2 else reported


class MultiheadAttention(Module):
    """Attention on `[length, batch, embed_dim]`, or with `batch_first` on `[batch, length, embed_dim]`.

    A call returns the output, and the attention weights `[batch, queries, keys]` unless `need_weights` is off.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if embed_dim % num_heads:
            raise ValueError(f"embed_dim is {embed_dim}, which {num_heads} heads cannot share equally")
        rngs = make_rngs(rngs)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def parameter(present: bool, shape: tuple[int, ...], initialise: Any = init_xavier_uniform) -> Any:
            return initialise(nnx.Param(jnp.zeros(shape, dtype)), rngs=rngs) if present else None

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(packed, (3 * embed_dim, embed_dim))
        self.q_proj_weight = parameter(not packed, (embed_dim, embed_dim))
        self.k_proj_weight = parameter(not packed, (embed_dim, self.kdim))
        self.v_proj_weight = parameter(not packed, (embed_dim, self.vdim))
        self.in_proj_bias = nnx.Param(jnp.zeros(3 * embed_dim, dtype)) if bias else None
        self.bias_k = parameter(add_bias_kv, (1, 1, embed_dim), init_xavier_normal)
        self.bias_v = parameter(add_bias_kv, (1, 1, embed_dim), init_xavier_normal)
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype, rngs=rngs)
        if bias:
            init_zeros(self.out_proj.bias)
        self.rngs = rngs.fork()

    def _project_in(self, *inputs: jax.Array) -> list[jax.Array]:
        if self.in_proj_weight is None:
            return _projected(inputs, (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight), self.in_proj_bias)
        if not _is_under_qwix(self):
            return _projected(inputs, self.in_proj_weight, self.in_proj_bias)
        stacked = (linear(input, self.in_proj_weight, self.in_proj_bias) for input in inputs)
        return [jnp.split(projections, 3, axis=-1)[part] for part, projections in enumerate(stacked)]

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[jax.Array, Any]:
        _check_causal_hint(is_causal, attn_mask)
        swapped = self.batch_first and query.ndim == 3
        if swapped:
            query, key, value = (array.swapaxes(0, 1) for array in (query, key, value))
        mixed, attention = _attend_by_heads(
            self._project_in(query, key, value),
            self.num_heads,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout if self.training else 0.0,
            key_padding_mask,
            attn_mask,
            need_weights,
            average_attn_weights,
            self.rngs,
        )
        # PyTorch reads the weights of `out_proj` without calling it, so its hooks and overrides do not run.
        output = (
            self.out_proj(mixed) if _is_under_qwix(self) else linear(mixed, self.out_proj.weight, self.out_proj.bias)
        )
        return output.swapaxes(0, 1) if swapped else output, attention
