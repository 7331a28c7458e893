"""How transformers' models make their masks, and choose their attention and their experts' implementation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.nn.attention import scaled_dot_product_attention
from maxagent.migration.emitted.support.ops.choices import _chosen


def _attention_mask(
    reaches: Callable[[Any, Any], Any] | None,
    config: Any,
    inputs_embeds: jax.Array,
    attention_mask: Any,
    cache: Any = None,
    position_ids: Any = None,
    or_mask_function: Any = None,
    and_mask_function: Any = None,
    *,
    encoder_hidden_states: Any = None,
    block_sequence_ids: Any = None,
    past_key_values: Any = None,
    **options: Any,
) -> Any:
    """The mask `[batch, 1, queries, keys]`. For "sdpa" it is true where a query may look, else it is added."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return attention_mask
    cache = past_key_values if cache is None else cache
    batch, queries = inputs_embeds.shape[:2]
    if cache is not None:
        keys = cache.key_length(queries)
    else:
        source = inputs_embeds if encoder_hidden_states is None else encoder_hidden_states
        keys = source.shape[1] if attention_mask is None else attention_mask.shape[-1]
    row, key = jnp.arange(batch)[:, None, None, None], jnp.arange(keys)
    query = jnp.arange(queries)[:, None] + (0 if cache is None else cache.get_seq_length())
    allowed = True if reaches is None else reaches(query, key)
    if or_mask_function is not None:
        allowed |= or_mask_function(row, 0, query, key)
    if and_mask_function is not None:
        allowed &= and_mask_function(row, 0, query, key)
    if block_sequence_ids is not None:
        blocks = _padded_to(block_sequence_ids, keys, -1)
        allowed |= (blocks[row, query] == blocks[row, key]) & (blocks[row, key] >= 0)
    if attention_mask is not None:
        allowed &= _padded_to(attention_mask.astype(bool), keys, False)[:, None, None]
    elif cache is not None and reaches is None:
        allowed &= key <= query[-1]  # The rest of a cache of a fixed size is empty.
    elif cache is None and position_ids is not None and position_ids.ndim == 2 and keys == queries:
        # Positions that start again mark sequences packed into one row.
        sequence = (jnp.diff(position_ids, prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)
        allowed &= sequence[:, None, :, None] == sequence[:, None, None, :]
    if allowed is True:
        return None
    allowed = jnp.broadcast_to(allowed, (batch, 1, queries, keys))
    if config._attn_implementation == "sdpa":
        return allowed
    return jnp.where(allowed, 0, jnp.finfo(inputs_embeds.dtype).min).astype(inputs_embeds.dtype)


def _padded_to(array: jax.Array, length: int, value: Any) -> jax.Array:
    return jnp.pad(array, ((0, 0), (0, max(length - array.shape[1], 0))), constant_values=value)[:, :length]


def create_causal_mask(config: Any, *args: Any, **kwargs: Any) -> Any:
    is_causal = getattr(config, "is_causal", True)
    return _attention_mask((lambda query, key: key <= query) if is_causal else None, config, *args, **kwargs)


def create_sliding_window_causal_mask(config: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(config, "is_causal", True):
        return create_bidirectional_sliding_window_mask(config, *args, **kwargs)
    window = config.sliding_window
    return _attention_mask(lambda query, key: (key <= query) & (key > query - window), config, *args, **kwargs)


def create_bidirectional_mask(
    config: Any, inputs_embeds: jax.Array, attention_mask: Any, encoder_hidden_states: Any = None, **kwargs: Any
) -> Any:
    kwargs["encoder_hidden_states"] = encoder_hidden_states
    return _attention_mask(None, config, inputs_embeds, attention_mask, **kwargs)


def create_bidirectional_sliding_window_mask(config: Any, *args: Any, **kwargs: Any) -> Any:
    return _attention_mask(lambda query, key: abs(query - key) <= config.sliding_window, config, *args, **kwargs)


def create_recurrent_attention_mask(
    config: Any, inputs_embeds: jax.Array, attention_mask: Any, cache: Any = None, **options: Any
) -> Any:
    """The `[batch, length]` mask of the new positions, by which a state-space layer passes over padding."""
    length, cache = inputs_embeds.shape[1], options.get("past_key_values", cache)
    if attention_mask is None or attention_mask.ndim != 2 or length == 1:
        return None
    if cache is not None and attention_mask.shape[1] == cache.max_cache_len:
        return jax.lax.dynamic_slice_in_dim(attention_mask, cache.get_seq_length(), length, 1)
    return attention_mask[:, -length:]


def sdpa_attention_forward(
    module: Any,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    *,
    rngs: nnx.Rngs | None = None,
    **options: Any,
) -> tuple[jax.Array, None]:
    """Attention from `[batch, heads, length, size]` to `[batch, length, heads, size]`."""
    if options.get("softcap") is not None:
        raise ValueError("This model caps its scores, which sdpa cannot. Build it with attn_implementation='eager'.")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    if position_bias is not None and attention_mask is not None and attention_mask.dtype == bool:
        attention_mask = jnp.where(attention_mask, position_bias, jnp.finfo(key.dtype).min)
    elif position_bias is not None:
        attention_mask = position_bias if attention_mask is None else position_bias + attention_mask
    is_grouped = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scaling, is_grouped, rngs=rngs
    )
    return output.swapaxes(1, 2), None


class AttentionInterface(dict[str, Any]):
    """Attention functions by the names that `attn_implementation` takes. "eager" is each model's own."""

    def get_interface(self, name: str | None, default: Any) -> Any:
        return _chosen("attn_implementation", name or "eager", {**self, "eager": default})


ALL_ATTENTION_FUNCTIONS = AttentionInterface(sdpa=sdpa_attention_forward)


def use_experts_implementation(
    cls: Any = None,
    *,
    is_transposed: bool = False,
    has_bias: bool = False,
    has_gate: bool = True,
    has_post_expert_norm: bool = False,
    **options: Any,
) -> Any:
    """Decorate a class of experts, so that tokens are sorted by expert and multiplied in groups.

    The class's own loop, "eager", cannot run under jit.
    """

    def call_in_groups(self: Any, states: jax.Array, top_k_index: jax.Array, top_k_weights: jax.Array) -> jax.Array:
        order = jnp.argsort(top_k_index.ravel())
        experts = top_k_index.ravel()[order]

        def project(rows: jax.Array, name: str) -> jax.Array:
            weights = getattr(self, name)[...]
            sizes = jnp.bincount(experts, length=len(weights))
            rows = jax.lax.ragged_dot(rows, weights if is_transposed else weights.mT, sizes)
            return rows + getattr(self, f"{name}_bias")[...][experts] if has_bias else rows

        rows = project(states[order // top_k_index.shape[-1]], "gate_up_proj" if has_gate else "up_proj")
        if has_gate and hasattr(self, "_apply_gate"):
            rows = self._apply_gate(rows)
        elif has_gate:
            gate, up = jnp.split(rows, 2, axis=-1)
            rows = self.act_fn(gate) * up
        else:
            rows = self.act_fn(rows)
        rows = project(rows, "down_proj")
        rows = self._apply_post_expert_norm(rows, experts) if has_post_expert_norm else rows
        rows = rows[jnp.argsort(order)].reshape(*top_k_index.shape, -1)
        return (rows * top_k_weights[..., None]).sum(-2).astype(states.dtype)

    def decorate(cls: Any) -> Any:
        construct, call_one_by_one = cls.__init__, cls.__call__

        @functools.wraps(construct)
        def construct_with_config(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, config, *args, **kwargs)
            self.config = config

        def call(self: Any, *args: Any) -> jax.Array:
            return (call_one_by_one if self.config._experts_implementation == "eager" else call_in_groups)(self, *args)

        cls.__init__, cls.__call__ = construct_with_config, call
        return cls

    return decorate if cls is None else decorate(cls)
