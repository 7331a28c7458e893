"""Whisper's `generate`: a prompt of language and task, timestamps, and audio that is longer than one window."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.hf.decoding import _continued, encode_inputs
from maxagent.migration.emitted.support.hf.generation import GenerationMixin
from maxagent.migration.emitted.support.hf.generation_options import (
    _checked_options,
    _GenerationOptions,
    _merged_options,
)
from maxagent.migration.emitted.support.hf.token_scores import _Text
from maxagent.migration.emitted.support.ops.choices import _chosen

# Each language's code by its name, as the migrated library has them.
LANGUAGE_CODES: dict[str, str] = {}
_FRAMES_PER_TIMESTAMP = 2  # The encoder's convolutions halve the length.


@dataclasses.dataclass(frozen=True)
class _SpeechOptions:
    """The options that only Whisper has. Most come from its checkpoint."""

    language: Any = None
    task: Any = None
    return_timestamps: Any = None
    prompt_ids: Any = None
    decoder_input_ids: Any = None
    forced_decoder_ids: Any = None
    is_multilingual: Any = None
    lang_to_id: Any = None
    task_to_id: Any = None
    no_timestamps_token_id: Any = None
    max_initial_timestamp_index: Any = None
    # These serve only options that are refused.
    alignment_heads: Any = None
    prev_sot_token_id: Any = None


_SPEECH_OPTIONS = [field.name for field in dataclasses.fields(_SpeechOptions)]


@dataclasses.dataclass(frozen=True)
class _TimestampRule:
    """Makes each piece of text lie between two timestamps, which never go back. They are the tokens from `first` on."""

    first: int
    end_token: int
    latest_start: int | None

    def __call__(self, scores: jax.Array, text: _Text) -> jax.Array:
        tokens, places = jnp.arange(scores.shape[-1]), jnp.arange(text.tokens.shape[1])
        is_time, written = tokens >= self.first, text.length - text.start
        before, last = (text.last(2) >= self.first).T[..., None]
        has_opened = last & ((written == 1) | (before & (written > 1)))
        has_closed = last & ~before & (written > 1)
        latest = text.tokens.max(-1, keepdims=True, where=(places >= text.start) & (places < text.length), initial=0)
        is_banned = is_time & (has_opened | (tokens < latest + ~has_closed))
        is_banned |= (tokens == self.first - 1) | (has_closed & (tokens < self.end_token))
        too_late = tokens > self.first + (len(tokens) if self.latest_start is None else self.latest_start)
        scores = jnp.where(is_banned | ((written == 0) & (~is_time | too_late)), -jnp.inf, scores)
        # A timestamp is due when all of them together are likelier than any other token.
        timed = jax.nn.logsumexp(scores[:, self.first :], -1, keepdims=True)
        return jnp.where(~is_time & (timed > scores[:, : self.first].max(-1, keepdims=True)), -jnp.inf, scores)


@nnx.jit
def first_logits(model: Any, features: Any, starts: Any) -> jax.Array:
    return model(features, decoder_input_ids=starts, use_cache=False, return_dict=True).logits[:, -1]


def _language_tokens(model: Any, features: Any, start: int, speech: _SpeechOptions) -> list[int]:
    """For each row, the token of the language that was asked for, or else of the one that the model hears."""
    if speech.language is None:
        known = np.sort(list(speech.lang_to_id.values()))
        logits = np.asarray(first_logits(model, features, np.full((len(features), 1), start)))
        return list(known[logits[:, known].argmax(-1)])
    names = [speech.language] * len(features) if isinstance(speech.language, str) else speech.language
    if len(names) != len(features):
        raise ValueError(f"There are {len(names)} languages for {len(features)} recordings. Give one, or one for each.")
    by_code = {token.strip("<|>"): index for token, index in speech.lang_to_id.items()}
    return [_chosen("language", LANGUAGE_CODES.get(name.lower(), name.lower().strip("<|>")), by_code) for name in names]


def _speech_prompts(model: Any, features: Any, start: int, speech: _SpeechOptions) -> Any:
    """For each row: any `prompt_ids`, the start token, the language, the task, and whether to leave out times."""
    is_asked = speech.language is not None or speech.task is not None
    if is_asked and (speech.is_multilingual is False or not speech.lang_to_id or not speech.task_to_id):
        raise ValueError("This checkpoint's generation_config has no languages and tasks. Leave out language and task.")
    forced = {} if is_asked else dict(speech.forced_decoder_ids or ())
    if sorted(forced) != list(range(1, len(forced) + 1)):
        raise ValueError("forced_decoder_ids must fill the places from 1 on. Pass language and task instead.")
    languages = [forced.pop(1, None)] * len(features)
    if speech.lang_to_id and languages[0] is None:
        languages = _language_tokens(model, features, start, speech)
    task = [_chosen("task", speech.task or "transcribe", speech.task_to_id)] if is_asked else forced.values()
    untimed = speech.no_timestamps_token_id
    before = [] if speech.prompt_ids is None else np.ravel(speech.prompt_ids).tolist()
    rows = [[token for token in (start, language, *task) if token not in (None, untimed)] for language in languages]
    return np.array([before + row + ([] if speech.return_timestamps or untimed is None else [untimed]) for row in rows])


def _settled(tokens: list[int], options: _GenerationOptions, first_time: float, frames: int) -> tuple[list[int], int]:
    """A window's tokens that stand, and the frames that they cover. A piece that was cut off is heard again."""
    tokens = tokens[: next((place for place, token in enumerate(tokens) if token in options.ends), None)]
    is_time = [token >= first_time for token in tokens]
    joints = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not joints or is_time[-2:] == [False, True]:
        return tokens, frames
    covered = int(tokens[joints[-1] - 1] - first_time) * _FRAMES_PER_TIMESTAMP
    return tokens[: joints[-1] + 1], covered or frames


def _audio_windows(features: Any, starts: Any, ends: Any, size: int) -> Any:
    """From `[batch, bins, frames]`, the `size` frames from each row's start on, with zeros past its end."""
    parts = (row[:, start:end][:, :size] for row, start, end in zip(features, starts, ends, strict=True))
    return np.stack([np.pad(part, ((0, 0), (0, size - part.shape[1]))) for part in parts])


def _speech_options(
    options: dict[str, Any], temperature: Any, is_long: bool
) -> tuple[_SpeechOptions, _GenerationOptions]:
    """Whisper's own options, and the common ones. It samples only when the call gives a `temperature`."""
    speech = _SpeechOptions(**{name: options[name] for name in _SPEECH_OPTIONS if name in options})
    if is_long and speech.return_timestamps is False:
        raise ValueError("Audio that is longer than one window needs timestamps. Pass return_timestamps=True.")
    speech = dataclasses.replace(speech, return_timestamps=is_long or speech.return_timestamps)
    if speech.return_timestamps and speech.no_timestamps_token_id is None:
        raise ValueError("Timestamps, which long audio needs too, need no_timestamps_token_id in generation_config.")
    if speech.decoder_input_ids is not None and (speech.return_timestamps or speech.prompt_ids is not None):
        raise NotImplementedError("generate does not support decoder_input_ids with timestamps or with prompt_ids.")
    if np.ndim(temperature):
        raise NotImplementedError("generate does not support falling back on other temperatures. Give one.")
    if options.get("do_sample") and not temperature:
        raise ValueError("Whisper samples only with a temperature. Give a positive one, or leave out do_sample.")
    common = {name: value for name, value in options.items() if name not in _SPEECH_OPTIONS}
    return speech, _checked_options(common | ({"do_sample": True, "num_beams": 1} if temperature else {}))


class WhisperGenerationMixin(GenerationMixin):
    """Gives a speech model Whisper's `generate`."""

    def generate(
        self: Any,
        inputs: Any = None,
        attention_mask: Any = None,
        *,
        generation_config: Any = None,
        rngs: nnx.Rngs | None = None,
        **given: Any,
    ) -> jax.Array:
        """The tokens of `[batch, bins, frames]`, without the prompt and the end token, padded on the right."""
        input_features = given.pop("input_features", None) if inputs is None else inputs
        size, limit = _FRAMES_PER_TIMESTAMP * self.config.max_source_positions, self.config.max_target_positions
        merged = _merged_options(self.generation_config, generation_config, given, _SPEECH_OPTIONS)
        is_long = np.ndim(input_features) == 3 and input_features.shape[-1] > size
        speech, options = _speech_options(merged, given.get("temperature"), is_long)
        if np.ndim(input_features) != 3:
            raise ValueError("generate takes input_features of [batch, bins, frames], as the processor makes them.")
        features, ends = np.asarray(input_features), np.full(len(input_features), input_features.shape[-1])
        if is_long and len(features) > 1:
            if attention_mask is None:
                raise ValueError("A batch of long recordings needs an attention_mask, which says where each ends.")
            ends = np.asarray(attention_mask).sum(-1)
        if (prompts := speech.decoder_input_ids) is None:
            opening = _audio_windows(features, 0 * ends, [size] * len(ends), size)
            prompts = _speech_prompts(self, opening, options.decoder_start_token_id, speech)
        start = np.shape(prompts)[1]
        if start + (options.max_new_tokens or 1) > limit:
            raise ValueError(f"The decoder holds {limit} tokens, and the prompt has {start}. Lower max_new_tokens.")
        copies = options.num_return_sequences
        features, ends, prompts = (np.repeat(rows, copies, 0) for rows in (features, ends, prompts))
        options = dataclasses.replace(options, num_return_sequences=1)

        first_time = np.inf if speech.no_timestamps_token_id is None else speech.no_timestamps_token_id + 1
        rule = None
        if speech.return_timestamps:
            rule = _TimestampRule(int(first_time), options.ends[0], speech.max_initial_timestamp_index)
        texts: list[list[int]] = [[] for _ in features]
        heard = np.zeros_like(ends)
        while (heard < ends).any():  # Rows that are done stay in the batch, so that its shape does not change.
            longest = (options.max_length or 20) + min(start, limit // 2 - 1)
            options = dataclasses.replace(options, max_length=min(longest, limit))
            encoded = encode_inputs(self.get_encoder(), _audio_windows(features, heard, ends, size), None)
            rows = np.asarray(_continued(self, prompts, np.ones_like(prompts), options, rngs, encoded, rule=rule))
            for index in np.flatnonzero(heard < ends):
                frames = min(size, ends[index] - heard[index])
                tokens, covered = _settled(rows[index, start:].tolist(), options, first_time, frames)
                texts[index] += tokens
                heard[index] += covered
        width = max(map(len, texts))
        return jnp.array([text + [options.pad_token_id] * (width - len(text)) for text in texts], jnp.int32)
