"""Key-value caches. Each is a pytree: under jit, pass one in and take the new one from the output's `cache`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _CacheLayer:
    """One layer's keys and values, `[batch, heads, positions, size]`. A fixed cache has `filled` of them in use."""

    keys: Any = None
    values: Any = None
    filled: Any = None


class Cache:
    """The base of the key-value caches. Each is a pytree: pass one into jit, and take the new one from the output."""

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
        self.layers += [_CacheLayer() for _ in range(index + 1 - len(self.layers))]
        return self.layers[index]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else _CacheLayer()
        if layer.keys is None:
            return 0
        return layer.keys.shape[-2] if layer.filled is None else layer.filled

    def key_length(self, query_length: int) -> int:
        """How many keys the next call attends over."""
        return self.max_cache_len or self.get_seq_length() + query_length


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
        layer, start = self._layer(layer_idx), self.get_seq_length(layer_idx)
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

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.self_attention_cache.get_seq_length(layer_idx)

    def key_length(self, query_length: int) -> int:
        return self.self_attention_cache.key_length(query_length)
