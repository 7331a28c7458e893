"""A migrated model behind the interface of Tunix's trainers and its sampler.

They call `model(tokens, positions, cache, attention_mask)` for `(logits, cache)`. The mask is `[batch, queries, keys]`,
and `positions` counts the tokens that are not padding.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import nnx_support as support
from flax import nnx


class Adapter(nnx.Module):
    """Adapts any causal model, given the function `logits(model, tokens)`.

    The model needs no mask: each row's padding moves to its end, where no token can see it. It needs no cache either,
    at the price that sampling runs the whole text again for each token.
    """

    def __init__(self, model: Any, logits: Callable[[Any, jax.Array], jax.Array]) -> None:
        self.model, self._logits = model, logits
        tokens = jnp.zeros((1, 2), jnp.int32)
        self.num_embed = nnx.eval_shape(lambda model: logits(model, tokens), nnx.clone(model)).shape[-1]

    def init_cache(self, batch_size: int, cache_size: int, dtype: Any) -> Any:
        return {"tokens": jnp.zeros((batch_size, cache_size), jnp.int32), "length": jnp.int32(0)}

    def __call__(self, tokens: jax.Array, positions: jax.Array, cache: Any, attention_mask: jax.Array) -> Any:
        if cache is not None:
            length = cache["length"] + tokens.shape[1]
            tokens = jax.lax.dynamic_update_slice_in_dim(cache["tokens"], tokens, cache["length"], axis=1)
            cache = {"tokens": tokens, "length": length}
        padding_last = jnp.argsort(~_is_token(attention_mask), axis=1, stable=True)
        model = nnx.clone(self.model)  # Some note things on themselves, such as their last loss, which Tunix refuses.
        logits = self._logits(model, jnp.take_along_axis(jnp.maximum(tokens, 0), padding_last, axis=1))
        return jnp.take_along_axis(logits, positions[..., None], axis=1), cache


class TransformersAdapter(Adapter):
    """Adapts a model of transformers, which takes a mask and positions, and samples with a key-value cache."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, _plain_logits)

    def init_cache(self, batch_size: int, cache_size: int, dtype: Any) -> Any:
        return support.StaticCache(max_cache_len=cache_size)

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        cache: Any,
        attention_mask: jax.Array,
        decode_only_last_token: bool = False,
    ) -> Any:
        accepted = inspect.signature(self.model.__call__).parameters
        inputs = {"position_ids": positions, "cache": cache, "past_key_values": cache}
        inputs |= {"logits_to_keep": 1} if decode_only_last_token else {}
        logits = nnx.clone(self.model)(
            jnp.maximum(tokens, 0),
            attention_mask=_is_token(attention_mask).astype(jnp.int32),
            use_cache=cache is not None,
            **{name: value for name, value in inputs.items() if name in accepted},
        ).logits
        return logits[:, -1:] if decode_only_last_token else logits, cache


def _plain_logits(model: Any, tokens: jax.Array) -> jax.Array:
    return model(tokens).logits


def _is_token(attention_mask: jax.Array) -> jax.Array:
    """Which keys are not padding. The last query may see all of those."""
    return attention_mask[:, -1].astype(bool)
