"""The stock Transformer layers. The `is_causal` arguments are only hints about the masks, as in PyTorch."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.activations import gelu
from maxagent.migration.emitted.support.nn.attention import MultiheadAttention
from maxagent.migration.emitted.support.nn.containers import ModuleList
from maxagent.migration.emitted.support.nn.dropout import Dropout
from maxagent.migration.emitted.support.nn.initialisers import init_xavier_uniform
from maxagent.migration.emitted.support.nn.linear import Linear
from maxagent.migration.emitted.support.nn.normalisation import LayerNorm
from maxagent.migration.emitted.support.ops.choices import _chosen


class _TransformerLayer(Module):
    """The base of the encoder and decoder layers. A subclass names its attentions."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        rngs = make_rngs(rngs)
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype, rngs=rngs)
            setattr(self, name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype, rngs=rngs)
        for block in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{block}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{block}", Dropout(dropout, rngs=rngs))
        self.norm_first = norm_first
        if isinstance(activation, str):
            activation = _chosen("activation", activation, {"relu": jax.nn.relu, "gelu": gelu})
        self.activation: Any = activation

    def _feed_forward(self, x: jax.Array) -> jax.Array:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _with_residuals(self, x: jax.Array, *attentions: Callable[[jax.Array], jax.Array]) -> jax.Array:
        for block, function in enumerate((*attentions, self._feed_forward), 1):
            norm, drop = getattr(self, f"norm{block}"), getattr(self, f"dropout{block}")
            x = x + drop(function(norm(x))) if self.norm_first else norm(x + drop(function(x)))
        return x


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and a feed-forward network on `[length, batch, d_model]`, unless `batch_first`."""

    _attentions = ("self_attn",)

    def __call__(
        self, src: jax.Array, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> jax.Array:
        return self._with_residuals(
            src, lambda x: self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]
        )


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention, attention to `memory` and a feed-forward network, shaped as in the encoder."""

    _attentions = ("self_attn", "multihead_attn")

    def __call__(
        self,
        tgt: jax.Array,
        memory: jax.Array,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> jax.Array:
        return self._with_residuals(
            tgt,
            lambda x: self.self_attn(x, x, x, tgt_key_padding_mask, False, tgt_mask, is_causal=tgt_is_causal)[0],
            lambda x: self.multihead_attn(
                x, memory, memory, memory_key_padding_mask, False, memory_mask, is_causal=memory_is_causal
            )[0],
        )


class TransformerEncoder(Module):
    """A stack of copies of `encoder_layer`, and then perhaps `norm`."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Any = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def __call__(
        self, src: jax.Array, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> jax.Array:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


class TransformerDecoder(Module):
    """A stack of copies of `decoder_layer`, and then perhaps `norm`."""

    def __init__(
        self, decoder_layer: Module, num_layers: int, norm: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.layers = ModuleList(copy.deepcopy(decoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def __call__(self, tgt: jax.Array, memory: jax.Array, *masks: Any, **named_masks: Any) -> jax.Array:
        for layer in self.layers:
            tgt = layer(tgt, memory, *masks, **named_masks)
        return tgt if self.norm is None else self.norm(tgt)


class Transformer(Module):
    """An encoder and a decoder on `[length, batch, d_model]`, unless `batch_first`."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = "relu",
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        rngs = make_rngs(rngs)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        layer = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        self.encoder = custom_encoder or TransformerEncoder(
            TransformerEncoderLayer(*layer, dtype=dtype, rngs=rngs),
            num_encoder_layers,
            LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype),
        )
        self.decoder = custom_decoder or TransformerDecoder(
            TransformerDecoderLayer(*layer, dtype=dtype, rngs=rngs),
            num_decoder_layers,
            LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype),
        )
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init_xavier_uniform(parameter, rngs=rngs)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> jax.Array:
        return jnp.triu(jnp.full((sz, sz), -jnp.inf, dtype or jnp.float32), k=1)

    def __call__(
        self,
        src: jax.Array,
        tgt: jax.Array,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> jax.Array:
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal=tgt_is_causal, memory_is_causal=memory_is_causal)
