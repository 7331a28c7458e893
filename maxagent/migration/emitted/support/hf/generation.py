"""Generating text with a cache of a fixed size."""

import inspect
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.explicit_axes import _gathered
from maxagent.migration.emitted.support.hf.caches import StaticCache
from maxagent.migration.emitted.support.module import make_rngs

_GENERATION_DEFAULTS = {
    "max_new_tokens": None,
    "max_length": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "num_beams": 1,
}
_WITHOUT_EFFECT = ("use_cache", "cache_implementation", "bos_token_id", "transformers_version", "_from_model_config")


@nnx.jit(donate_argnames="cache")
def decode_step(model: Any, tokens: jax.Array, positions: jax.Array, mask: jax.Array, cache: Any) -> tuple[Any, Any]:
    """The logits that follow `tokens`, and the cache with them in it. `mask` spans the whole cache."""
    accepted = inspect.signature(model.__call__).parameters
    inputs = {"position_ids": positions, "logits_to_keep": 1, "cache": cache, "past_key_values": cache}
    inputs = {name: value for name, value in inputs.items() if name in accepted}
    return model(tokens, attention_mask=mask, use_cache=True, return_dict=True, **inputs).logits[:, -1], cache


def _penalised(logits: jax.Array, tokens: jax.Array, penalty: float) -> jax.Array:
    """The `[batch, vocabulary]` logits, lowered for every token that its row of `tokens` already holds."""
    is_seen = jnp.zeros(logits.shape, bool).at[jnp.arange(len(tokens))[:, None], tokens].set(True)
    return jnp.where(is_seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def _sampled(logits: jax.Array, options: dict[str, Any], key: jax.Array) -> jax.Array:
    """One token for each row of `[batch, vocabulary]`, drawn with the options' temperature, top-k and top-p."""
    logits /= options["temperature"]
    if options["top_k"]:
        least = jax.lax.top_k(logits, min(options["top_k"], logits.shape[-1]))[0][:, -1:]
        logits = jnp.where(logits < least, -jnp.inf, logits)
    if options["top_p"] < 1:
        ranked = jnp.sort(logits, descending=True)
        chances = jax.nn.softmax(ranked)
        least = jnp.where(chances.cumsum(-1) - chances < options["top_p"], ranked, jnp.inf).min(-1, keepdims=True)
        logits = jnp.where(logits < least, -jnp.inf, logits)
    return jax.random.categorical(key, logits)


class _GenerationConfig(types.SimpleNamespace):
    """A model's options for `generate`, with the defaults for those that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return _GENERATION_DEFAULTS[name] if name in _GENERATION_DEFAULTS else object.__getattribute__(self, name)


def _stored_generation_options(config: Any) -> dict[str, Any]:
    """What generation_config.json holds: the configuration's special tokens, and the options that were set."""
    options = {name: getattr(config, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    options |= vars(getattr(config, "_generation", _GenerationConfig()))
    options.pop("_from_model_config", None)  # With it, transformers 4 may put the configuration's values back.
    return {name: value for name, value in options.items() if value is not None}


class GenerationMixin:
    """Gives a language model `generate`."""

    config: Any

    @property
    def generation_config(self) -> Any:
        tokens = {name: getattr(self.config, name, None) for name in ("eos_token_id", "pad_token_id")}
        return vars(self.config).setdefault("_generation", _GenerationConfig(**tokens))

    def _generation_options(self, given: dict[str, Any]) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self.generation_config).items() if value is not None}
        options = _GENERATION_DEFAULTS | stored | given
        asked = (name for name, value in options.items() if value and name not in _GENERATION_DEFAULTS)
        refused = sorted(name for name in asked if name not in _WITHOUT_EFFECT)
        if options["num_beams"] != 1:
            refused.append("num_beams")
        if self.config.is_encoder_decoder:
            refused.append("an encoder")
        if refused:
            raise NotImplementedError(
                f"generate does not support {', '.join(refused)}. Switch that off, or write a loop around the model."
            )
        return options

    def generate(
        self, input_ids: Any, attention_mask: Any = None, *, rngs: nnx.Rngs | None = None, **given: Any
    ) -> jax.Array:
        """Continue `[batch, length]` tokens, greedily or by sampling. Pad unequal prompts on the left."""
        options, tokens = self._generation_options(given), _gathered(input_ids)
        batch, start = tokens.shape
        count = options["max_new_tokens"] or (options["max_length"] or start + 20) - start
        ends = jnp.array([] if options["eos_token_id"] is None else options["eos_token_id"], tokens.dtype).ravel()
        padding = ends[:1].sum() if options["pad_token_id"] is None else options["pad_token_id"]
        if attention_mask is None:  # Padding shows by its token, unless that also ends a text.
            usual_ends = np.ravel(self.generation_config.eos_token_id).tolist()
            is_plain = options["pad_token_id"] not in (None, *ends.tolist(), *usual_ends)
            attention_mask = (tokens != padding) | (not is_plain)
        mask = jnp.pad(_gathered(attention_mask).astype(tokens.dtype), ((0, 0), (0, count)), constant_values=1)
        positions = jnp.maximum(mask.cumsum(-1) - 1, 0)
        stream = make_rngs(rngs) if options["do_sample"] else None
        cache, has_ended = StaticCache(max_cache_len=start + count), jnp.zeros(batch, bool)
        # The rest of the row repeats a token of the prompt, so that every step sees the same shapes.
        tokens, first = jnp.pad(tokens, ((0, 0), (0, count)), mode="edge"), 0
        for end in range(start, start + count):
            new, places = (jax.lax.dynamic_slice_in_dim(rows, first, end - first, 1) for rows in (tokens, positions))
            logits, cache = decode_step(self, new, places, mask, cache)
            logits = logits.astype(jnp.float32)
            if jnp.isnan(logits).any():
                raise ValueError(
                    f"The logits after {end} tokens are NaN, as past a model's last position. Ask for fewer."
                )
            if options["repetition_penalty"] != 1:
                logits = _penalised(logits, tokens, options["repetition_penalty"])
            chosen = logits.argmax(-1) if stream is None else _sampled(logits, options, stream())
            tokens, first = tokens.at[:, end].set(jnp.where(has_ended, padding, chosen)), end
            has_ended |= jnp.isin(chosen, ends)
            if has_ended.all():
                return tokens[:, : end + 1]
        return tokens
