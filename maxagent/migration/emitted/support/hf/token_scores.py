"""How the options of `generate` change the next token's scores. No shape depends on how much has been written."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.hf.generation_options import _GenerationOptions, _token_ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Text:
    """Rows of `[rows, longest]` tokens, of which the first `length` are written and the first `start` were given.

    `skipped` counts the padding at the start of each row.
    """

    tokens: jax.Array
    skipped: jax.Array
    start: Any
    length: Any

    def last(self, count: int) -> jax.Array:
        """The last `count` tokens of each row, with -1 for those before its beginning."""
        places = self.length - count + jnp.arange(count)
        return jnp.where(places < 0, -1, self.tokens[:, places])


_ScoreRule = Callable[[jax.Array, _Text], jax.Array]


def _flagged(scores: jax.Array, tokens: Any, where: Any) -> jax.Array:
    """A mask like `scores`, true for each token of `[rows, count]` for which `where` holds."""
    chosen = jnp.where(where, tokens, scores.shape[-1])
    return jnp.zeros(scores.shape, bool).at[jnp.arange(len(scores))[:, None], chosen].set(True, mode="drop")


def _is_among(scores: jax.Array, tokens: Any) -> Any:
    return np.isin(np.arange(scores.shape[-1]), _token_ids(tokens))


def _repeating(scores: jax.Array, text: _Text, size: int) -> jax.Array:
    """The tokens that would complete a run of `size` which their row already has."""
    firsts = jnp.arange(text.tokens.shape[1] - size + 1)
    runs = text.tokens[:, firsts[:, None] + jnp.arange(size)]
    is_begun_again = (runs[..., :-1] == text.last(size - 1)[:, None]).all(-1)
    return _flagged(scores, runs[..., -1], is_begun_again & (firsts + size <= text.length))


def _completing(scores: jax.Array, text: _Text, words: list[tuple[int, ...]]) -> jax.Array:
    """The tokens that would complete one of `words`."""
    longest = max(map(len, words))
    table = np.array([(-1,) * (longest - len(word)) + word for word in words])
    is_begun = ((table[:, :-1] == text.last(longest - 1)[:, None]) | (table[:, :-1] < 0)).all(-1)
    return _flagged(scores, table[:, -1], is_begun)


def _constrained(scores: jax.Array, text: _Text, options: _GenerationOptions) -> jax.Array:
    """The scores after the options that penalise, forbid and force tokens."""
    places, longest = jnp.arange(text.tokens.shape[1]), text.tokens.shape[1]
    if (penalty := options.repetition_penalty) != 1:
        is_seen = _flagged(scores, text.tokens, (places >= text.skipped[:, None]) & (places < text.length))
        scores = jnp.where(is_seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    shortest = options.min_length if options.min_new_tokens is None else text.start + options.min_new_tokens
    is_banned = _is_among(scores, options.ends) & (text.length < shortest)
    if 0 < options.no_repeat_ngram_size <= longest:
        is_banned |= _repeating(scores, text, options.no_repeat_ngram_size)
    if words := [word for word in options.bad_words_ids or () if len(word) > 1 or word[0] not in options.ends]:
        is_banned |= _completing(scores, text, words)
    scores = jnp.where(is_banned, -jnp.inf, scores)
    for forced, place in ((options.forced_bos_token_id, 1), (options.forced_eos_token_id, longest - 1)):
        if forced is not None:
            if not _is_among(scores, forced).any():
                raise ValueError(f"Token {forced} cannot be forced: there are only {scores.shape[-1]} tokens.")
            scores = jnp.where(text.length == place, jnp.where(_is_among(scores, forced), 0, -jnp.inf), scores)
    first_free = text.start + ((text.start == 1) & (options.forced_bos_token_id is not None))
    is_suppressed_here = _is_among(scores, options.begin_suppress_tokens) & (text.length == first_free)
    return jnp.where(_is_among(scores, options.suppress_tokens) | is_suppressed_here, -jnp.inf, scores)


def _narrowed(scores: jax.Array, options: _GenerationOptions) -> jax.Array:
    """The scores to sample from, after the temperature, top-k, top-p and min-p."""
    scores /= options.temperature
    fewest, count = options.candidates_per_beam, scores.shape[-1]
    ranked = jax.lax.top_k(scores, min(max(options.top_k or count, fewest), count))[0]
    scores = jnp.where(scores < ranked[:, -1:], -jnp.inf, scores)
    chances = jnp.exp(ranked - jax.nn.logsumexp(scores, -1, keepdims=True))
    is_kept = chances >= options.min_p * chances[:, :1]
    if options.top_p < 1:
        is_kept &= chances.cumsum(-1) - chances < options.top_p
    least = jnp.where(is_kept.at[:, :fewest].set(True), ranked, jnp.inf).min(-1, keepdims=True)
    return jnp.where(scores < least, -jnp.inf, scores)


def _adjusted_scores(scores: jax.Array, text: _Text, options: _GenerationOptions, rule: _ScoreRule | None) -> jax.Array:
    """The `[rows, vocabulary]` scores by which the next tokens are chosen. `rule` is a model's own."""
    scores = _constrained(scores, text, options)
    scores = scores if rule is None else rule(scores, text)
    scores = _narrowed(scores, options) if options.do_sample else scores
    return jax.nn.log_softmax(scores) if options.renormalize_logits else scores
