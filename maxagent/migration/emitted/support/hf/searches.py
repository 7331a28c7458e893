"""Choosing the next tokens: one for each row, or by beam search. Each step is one compiled function."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from maxagent.migration.emitted.support.hf.generation_options import _GenerationOptions
from maxagent.migration.emitted.support.hf.token_scores import _adjusted_scores, _ScoreRule, _Text


def _is_end(tokens: jax.Array, options: _GenerationOptions) -> jax.Array:
    return jnp.isin(tokens, jnp.array(options.ends, tokens.dtype))


def _appended(text: _Text, rows: jax.Array, tokens: jax.Array) -> _Text:
    return dataclasses.replace(text, tokens=rows.at[:, text.length].set(tokens), length=text.length + 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SingleSearch:
    """Continues each row with its likeliest token, or with one that is drawn. `is_open` until the row ends."""

    text: _Text
    is_open: jax.Array
    origins: None = None

    @classmethod
    def begin(cls, text: _Text, options: _GenerationOptions) -> Self:
        return cls(text, jnp.ones(len(text.tokens), bool))

    def advance(self, logits: jax.Array, key: Any, options: _GenerationOptions, rule: _ScoreRule | None) -> Self:
        scores = _adjusted_scores(logits, self.text, options, rule)
        chosen = jax.random.categorical(key, scores) if options.do_sample else scores.argmax(-1)
        if options.ends:
            padding = options.ends[0] if options.pad_token_id is None else options.pad_token_id
            chosen = jnp.where(self.is_open, chosen, padding)
        return type(self)(_appended(self.text, self.text.tokens, chosen), self.is_open & ~_is_end(chosen, options))

    def result(self, options: _GenerationOptions) -> jax.Array:
        return self.text.tokens[:, : int(self.text.length)]


def _picked(rows: jax.Array, indices: jax.Array) -> jax.Array:
    """From `[batch, count, ...]`, the entries that `[batch, wanted]` names."""
    return rows[jnp.arange(len(rows))[:, None], indices]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _BeamSearch:
    """Keeps each prompt's likeliest unfinished texts, its beams, and the best of those that have ended.

    `text` has a row for each beam, and `origins` says which row of the step before it continues. The other arrays
    start with `[batch, beams]`, and are sorted from the best down. An empty place has a score of minus infinity.
    """

    text: _Text
    origins: jax.Array
    scores: jax.Array
    ended: jax.Array
    ended_scores: jax.Array
    ended_lengths: jax.Array
    is_open: jax.Array  # `[batch]`: whether the prompt may still get a better text.

    @classmethod
    def begin(cls, text: _Text, options: _GenerationOptions) -> Self:
        ended = text.tokens.reshape(-1, options.num_beams, text.tokens.shape[1])
        empty = jnp.full(ended.shape[:2], -jnp.inf, jnp.float32)
        scores = empty.at[:, 0].set(0)  # The beams start alike, so only one counts.
        lengths = jnp.full(empty.shape, text.start, jnp.int32)
        return cls(text, jnp.arange(len(text.tokens)), scores, ended, empty, lengths, jnp.ones(len(ended), bool))

    def advance(self, logits: jax.Array, key: Any, options: _GenerationOptions, rule: _ScoreRule | None) -> Self:
        text, (batch, beams, longest) = self.text, self.ended.shape
        steps = _adjusted_scores(jax.nn.log_softmax(logits), text, options, rule)
        scores, choices = _candidates((self.scores.reshape(-1, 1) + steps).reshape(batch, -1), key, options)
        origins, tokens = jnp.divmod(choices, logits.shape[-1])
        origins += beams * jnp.arange(batch)[:, None]
        length = text.length + 1
        ends = _is_end(tokens, options) | (length == longest)

        def per_token(totals: jax.Array, length: Any) -> jax.Array:
            return totals / jnp.float32(length - text.start) ** options.length_penalty

        # A text that ends counts only if it was good enough for a beam.
        offered = jnp.where((ends & self.is_open[:, None])[:, :beams], per_token(scores[:, :beams], length), -jnp.inf)
        offered_rows = text.tokens[origins[:, :beams]].at[..., text.length].set(tokens[:, :beams])
        ended_scores, best = jax.lax.top_k(jnp.hstack([self.ended_scores, offered]), beams)
        ended = _picked(jnp.hstack([self.ended, offered_rows]), best)
        ended_lengths = _picked(jnp.hstack([self.ended_lengths, jnp.full_like(self.ended_lengths, length)]), best)

        scores, best = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), beams)
        origins, tokens = _picked(origins, best).ravel(), _picked(tokens, best).ravel()
        gains_by_growing = options.early_stopping == "never" and options.length_penalty > 0
        hoped_for = per_token(scores[:, 0], longest if gains_by_growing else length)
        is_open = self.is_open & (hoped_for > ended_scores[:, -1])
        if options.early_stopping is True:
            is_open &= jnp.isneginf(ended_scores[:, -1])
        text = _appended(text, text.tokens[origins], tokens)
        return type(self)(text, origins, scores, ended, ended_scores, ended_lengths, is_open)

    def result(self, options: _GenerationOptions) -> jax.Array:
        wanted = options.num_return_sequences
        lengths = self.ended_lengths[:, :wanted].reshape(-1, 1)
        rows = self.ended[:, :wanted, : int(lengths.max())].reshape(len(lengths), -1)
        # As in transformers, beams are padded with the end token if the padding token is 0.
        padding = options.pad_token_id or (*options.ends, 0)[0]
        return jnp.where(jnp.arange(rows.shape[1]) < lengths, rows, padding)


def _candidates(totals: jax.Array, key: Any, options: _GenerationOptions) -> tuple[jax.Array, jax.Array]:
    """The scores and indices of the continuations to consider, from the best down, of `[batch, continuations]`."""
    count = min(options.num_beams * options.candidates_per_beam, totals.shape[-1])
    if not options.do_sample:
        return jax.lax.top_k(totals, count)
    drawn = jax.lax.top_k(totals + jax.random.gumbel(key, totals.shape), count)[1]  # Draws without replacement.
    scores, order = jax.lax.top_k(_picked(totals, drawn), count)
    return scores, _picked(drawn, order)


@functools.partial(jax.jit, static_argnames=("options", "rule"))
def choose_tokens(
    search: Any, logits: jax.Array, key: Any, options: _GenerationOptions, rule: _ScoreRule | None
) -> tuple[Any, jax.Array, jax.Array]:
    """The search after one more token, whether it should go on, and whether any of the logits was NaN."""
    key = None if key is None else jax.random.fold_in(key, search.text.length)
    search = search.advance(logits.astype(jnp.float32), key, options, rule)
    return search, search.is_open.any(), jnp.isnan(logits).any()
