"""Caches of keys and values, and of recurrent states. Under jit, pass one in and take the output's `cache`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _CacheLayer:
    """One layer's keys and values, `[batch, heads, positions, size]`. A fixed cache has `filled` of them in use.

    A state-space layer has states instead, by their indices, and has `seen` so many positions.
    """

    keys: Any = None
    values: Any = None
    filled: Any = None
    conv_states: dict[int, Any] = dataclasses.field(default_factory=dict)
    recurrent_states: dict[int, Any] = dataclasses.field(default_factory=dict)
    seen: Any = None


class Cache:
    """The base of the caches. Each is a pytree: pass one into jit, and take the new one from the output."""

    layers: list[_CacheLayer]
    max_cache_len: int | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return list(self.layers), self.max_cache_len

    @classmethod
    def tree_unflatten(cls, max_cache_len: Any, layers: Any) -> Any:
        cache = object.__new__(cls)
        cache.layers, cache.max_cache_len = list(layers), max_cache_len
        return cache

    def __len__(self) -> int:
        return len(self.layers)

    def _layer(self, index: int) -> _CacheLayer:
        self.layers.extend(_CacheLayer() for _ in range(index + 1 - len(self.layers)))
        return self.layers[index]

    def get_seq_length(self, layer_idx: int | None = None) -> Any:
        """How many positions a layer holds, by default the first with attention."""
        layers = self.layers if layer_idx is None else self.layers[layer_idx : layer_idx + 1]
        for layer in layers:
            if layer.keys is not None:
                return layer.keys.shape[-2] if layer.filled is None else layer.filled
        return next((layer.seen for layer in layers if layer.seen is not None), 0)

    def key_length(self, query_length: int) -> int:
        """How many keys the next call attends over."""
        return self.max_cache_len or self.get_seq_length() + query_length

    def reorder_cache(self, beam_idx: jax.Array) -> None:
        """Make each row a copy of the one that `beam_idx` names."""
        self.layers[:] = jax.tree.map(lambda held: held[beam_idx] if held.ndim else held, self.layers)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._layer(layer_idx).conv_states.get(state_idx)

    def update_conv_state(
        self, conv_states: jax.Array, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None
    ) -> jax.Array:
        """Return `[batch, channels, length]` with the inputs before it, and keep as many as the kernel spans."""
        layer, length = self._layer(layer_idx), conv_states.shape[-1]
        if state_idx == 0:
            layer.seen = jnp.int32(length if layer.seen is None else layer.seen + length)
        if (held := layer.conv_states.get(state_idx)) is None:
            size = conv_kernel_size or length
            inputs = jnp.pad(conv_states, ((0, 0), (0, 0), (max(size - length, 0), 0)))
        else:
            size, inputs = held.shape[-1], jnp.concatenate([held, conv_states], -1)
        layer.conv_states[state_idx] = inputs[..., -size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._layer(layer_idx).recurrent_states.get(state_idx)

    def update_recurrent_state(self, recurrent_states: jax.Array, layer_idx: int, state_idx: int = 0) -> jax.Array:
        states = self._layer(layer_idx).recurrent_states
        states[state_idx] = recurrent_states.astype(states.get(state_idx, recurrent_states).dtype)
        return states[state_idx]

    def is_recording_past(self, layer_idx: int) -> bool:
        """True, so that a model calls `update_conv_state`. Its other way is to overwrite the state's array."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """How many earlier states to keep, for taking tokens back. These caches never do."""
        return 0


class DynamicCache(Cache):
    """A cache that grows with every call, so that each step under jit compiles again."""

    def __init__(self, config: Any = None) -> None:
        self.layers = []

    def update(self, keys: jax.Array, values: jax.Array, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        layer = self._layer(layer_idx)
        if layer.keys is not None:
            keys, values = jnp.concatenate([layer.keys, keys], -2), jnp.concatenate([layer.values, values], -2)
        layer.keys, layer.values = keys, values
        return keys, values


class StaticCache(Cache):
    """A cache that keeps its shapes from the first call on, so that one compiled step decodes every token."""

    def __init__(self, config: Any = None, max_cache_len: int | None = None, **options: Any) -> None:
        self.layers, self.max_cache_len = [], max_cache_len or config.get_text_config().max_position_embeddings

    def update(self, keys: jax.Array, values: jax.Array, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        layer = self._layer(layer_idx)
        start = 0 if layer.filled is None else layer.filled
        end, size = start + keys.shape[-2], self.key_length(0)
        if not isinstance(end, jax.core.Tracer) and end > size:
            raise ValueError(f"{end} positions do not fit a cache of {size}. Raise max_cache_len.")

        def written(held: Any, new: jax.Array) -> jax.Array:
            held = jnp.zeros((*new.shape[:-2], size, new.shape[-1]), new.dtype) if held is None else held
            # Under jit an overflow cannot raise, and would overwrite the last positions unnoticed.
            return jax.lax.dynamic_update_slice_in_dim(held, jnp.where(end > size, jnp.nan, new), start, -2)

        layer.keys, layer.values = written(layer.keys, keys), written(layer.values, values)
        layer.filled = jnp.asarray(end, jnp.int32)
        return layer.keys, layer.values


class EncoderDecoderCache(Cache):
    """A cache for each kind of attention. `is_updated` names the layers that hold the encoder's keys."""

    def __init__(self, self_attention_cache: Cache, cross_attention_cache: Cache) -> None:
        self.self_attention_cache, self.cross_attention_cache = self_attention_cache, cross_attention_cache
        self.is_updated = dict.fromkeys(range(len(cross_attention_cache)), True)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.self_attention_cache, self.cross_attention_cache], tuple(self.is_updated.items())

    @classmethod
    def tree_unflatten(cls, is_updated: Any, caches: Any) -> Any:
        cache = object.__new__(cls)
        (cache.self_attention_cache, cache.cross_attention_cache), cache.is_updated = caches, dict(is_updated)
        return cache

    def __len__(self) -> int:
        return len(self.self_attention_cache)

    def reorder_cache(self, beam_idx: jax.Array) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)
        self.cross_attention_cache.reorder_cache(beam_idx)

    def get_seq_length(self, layer_idx: int | None = None) -> Any:
        return self.self_attention_cache.get_seq_length(layer_idx)

    def key_length(self, query_length: int) -> int:
        return self.self_attention_cache.key_length(query_length)
