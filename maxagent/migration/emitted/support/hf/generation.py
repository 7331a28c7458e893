"""`generate` for language models, with or without an encoder."""

from typing import Any, NoReturn

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.hf.decoding import _continued, encode_inputs
from maxagent.migration.emitted.support.hf.generation_options import (
    GenerationConfig,
    _checked_options,
    _generation_config_of,
    _GenerationOptions,
    _merged_options,
    _token_ids,
)


def _prompt_and_mask(tokens: Any, mask: Any) -> tuple[Any, Any]:
    tokens = np.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise ValueError(f"generate takes integers of [batch, length], not {tokens.dtype} of {list(tokens.shape)}.")
    mask = np.ones_like(tokens) if mask is None else np.asarray(mask)
    if mask.shape != tokens.shape:
        raise ValueError(f"The attention mask has shape {mask.shape}. It must have the tokens', {tokens.shape}.")
    return tokens, mask


def _decoder_prompt(batch: int, tokens: Any, mask: Any, options: _GenerationOptions) -> tuple[Any, Any]:
    """The decoder's start token, and after it any tokens that were given, with their mask."""
    start = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
    if start is None:
        raise ValueError("The decoder has no token to start with. Pass decoder_start_token_id.")
    starts = np.broadcast_to(np.reshape(start, (-1, 1)), (batch, 1))
    tokens, mask = _prompt_and_mask(starts if tokens is None else tokens, mask)
    if len(tokens) != batch:
        raise ValueError(f"decoder_input_ids has {len(tokens)} rows. Give one for each of the {batch} inputs.")
    if (tokens[:, :1] == starts).any():
        return tokens, mask
    return np.hstack([starts, tokens]), np.pad(mask, ((0, 0), (1, 0)), constant_values=1)


class GenerationMixin:
    """Gives a language model `generate`."""

    config: Any

    @property
    def generation_config(self) -> Any:
        return _generation_config_of(self.config)

    @generation_config.setter
    def generation_config(self, options: Any) -> None:
        vars(self.config)["_generation"] = GenerationConfig(**options.to_dict())

    def generate(
        self: Any,
        inputs: Any = None,
        attention_mask: Any = None,
        *,
        generation_config: Any = None,
        rngs: nnx.Rngs | None = None,
        **given: Any,
    ) -> jax.Array:
        """Continue `[batch, length]` tokens, which are padded on the left, or answer the inputs of an encoder."""
        inputs = given.pop(self.main_input_name, None) if inputs is None else inputs
        names = ("decoder_input_ids", "decoder_attention_mask") if self.config.is_encoder_decoder else ()
        for_decoder = [given.pop(name, None) for name in names]
        options = _checked_options(_merged_options(self.generation_config, generation_config, given))
        if inputs is None and (options.bos_token_id is None or self.main_input_name != "input_ids"):
            raise ValueError(f"generate has nothing to start from. Pass {self.main_input_name}.")
        inputs = np.array([[options.bos_token_id]]) if inputs is None else inputs
        if for_decoder:
            prompts, mask = _decoder_prompt(len(inputs), for_decoder[0], for_decoder[1], options)
            encoded = encode_inputs(self.get_encoder(), inputs, attention_mask)
            return _continued(self, prompts, mask, options, rngs, encoded, attention_mask)
        prompts, mask = _prompt_and_mask(inputs, attention_mask)
        ends = (*options.ends, *_token_ids(self.generation_config.eos_token_id))
        if attention_mask is None and options.pad_token_id not in (None, *ends):
            mask = prompts != options.pad_token_id  # Padding shows by its token, unless that also ends a text.
        return _continued(self, prompts, mask, options, rngs)


class UntranslatedGenerationMixin(GenerationMixin):
    """Stands for a model's own way to generate, which the common one would get wrong."""

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{type(self).__name__} has a generate of its own, which was not translated. Write a loop around the model."
        )
