"""Running a model token by token, with one compilation for the prompt and one for all later steps."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.explicit_axes import _gathered
from maxagent.migration.emitted.support.hf.caches import DynamicCache, EncoderDecoderCache, StaticCache
from maxagent.migration.emitted.support.hf.configs import PreTrainedConfig
from maxagent.migration.emitted.support.hf.generation_options import _GenerationOptions
from maxagent.migration.emitted.support.hf.outputs import _CACHE_NAMES
from maxagent.migration.emitted.support.hf.searches import _BeamSearch, _SingleSearch, choose_tokens
from maxagent.migration.emitted.support.hf.token_scores import _ScoreRule, _Text
from maxagent.migration.emitted.support.module import make_rngs


def _accepted_by(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(model.__call__).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


@nnx.jit
def encode_inputs(encoder: Any, inputs: jax.Array, mask: Any) -> Any:
    return encoder(inputs, **_accepted_by(encoder, {"attention_mask": mask}), return_dict=True)


def _inputs_of_step(model: Any, text: _Text, count: int, given: dict[str, Any]) -> dict[str, Any]:
    """The model's inputs for the last `count` tokens. The mask and the positions in `given` span the whole text."""
    tokens, positions, mask = (
        jax.lax.dynamic_slice_in_dim(rows, text.length - count, count, 1)
        for rows in (text.tokens, given["positions"], given["mask"])
    )
    if model.config.is_encoder_decoder:
        inputs = {"decoder_input_ids": tokens, "decoder_attention_mask": given["mask"]}
        return inputs | {"encoder_outputs": given["encoded"], **_accepted_by(model, {"attention_mask": given["seen"]})}
    has_no_attention = set(getattr(model.config, "layer_types", None) or ()) == {"linear_attention"}
    inputs = {"input_ids": tokens, "attention_mask": mask if has_no_attention else given["mask"]}
    return inputs | _accepted_by(model, {"position_ids": positions})


@functools.partial(jax.jit, static_argnames=("structure", "count"), donate_argnames="cache")
def decode_step(
    structure: Any, weights: list[Any], draws: Any, text: _Text, count: int, origins: Any, given: Any, cache: Any
) -> tuple[jax.Array, Any, Any]:
    """The logits that follow `text`, the cache with its last `count` tokens, and the counts of the model's draws.

    The model comes flattened, because `nnx.jit` would walk through all its modules for every token.
    """
    graph, states = structure[0].unflatten(weights)
    model = nnx.merge(graph, draws, *states)
    if origins is not None:  # A beam stays with its prompt, so the encoder's keys need not move.
        getattr(cache, "self_attention_cache", cache).reorder_cache(origins)
    optional = _accepted_by(model, {"logits_to_keep": 1, **dict.fromkeys(_CACHE_NAMES, cache)})
    output = model(**_inputs_of_step(model, text, count, given), **optional, use_cache=True, return_dict=True)
    if not len(cache):
        raise NotImplementedError(
            f"{type(model).__name__} does not use transformers' common cache, which generate needs. "
            "Write a loop around the model."
        )
    return output.logits[:, -1], cache, nnx.state(model, nnx.RngCount)


def _longest_text(config: Any, start: int, options: _GenerationOptions) -> int:
    if options.max_new_tokens is not None:
        return int(start + options.max_new_tokens)
    longest = options.max_length or min(start + 20, getattr(config, "max_position_embeddings", None) or start + 20)
    if longest <= start:
        raise ValueError(f"The prompt has {start} tokens, and max_length is {longest}. Pass max_new_tokens.")
    return int(longest)


def _continued(
    model: Any,
    prompts: Any,
    mask: Any,
    options: _GenerationOptions,
    rngs: nnx.Rngs | None,
    encoded: Any = None,
    encoder_mask: Any = None,
    rule: _ScoreRule | None = None,
) -> jax.Array:
    """The `[batch, length]` prompts with what follows them, in `num_return_sequences` rows for each."""
    start = prompts.shape[1]
    longest = _longest_text(model.config, start, options)
    room, mask = ((0, 0), (0, longest - start)), np.asarray(mask, np.int32)
    positions = np.where(mask, mask.cumsum(-1) - 1, 0)
    positions = np.hstack([positions, positions[:, -1:] + np.arange(1, longest - start + 1)], dtype=np.int32)
    given = {"positions": positions, "mask": np.pad(mask, room, constant_values=1), "seen": encoder_mask}
    rows = np.pad(np.asarray(prompts, np.int32), room), mask.argmax(-1), given | {"encoded": encoded}
    copies = max(options.num_beams, options.num_return_sequences)
    tokens, skipped, given = jax.tree.map(lambda array: jnp.repeat(_gathered(array), copies, 0), rows)
    kind = _BeamSearch if options.num_beams > 1 else _SingleSearch
    search = kind.begin(_Text(tokens, skipped, jnp.int32(start), jnp.int32(start)), options)

    cache: Any = StaticCache(max_cache_len=longest)
    cache = cache if encoded is None else EncoderDecoderCache(cache, DynamicCache())
    key = make_rngs(rngs)() if options.do_sample else None
    graph, draws, *states = nnx.split(model, nnx.RngCount, ...)
    weights, tree = jax.tree.flatten((graph, states))
    configs = (vars(module).get("config") for module in model.modules())
    # jit compares the tree with the one that it has seen, which holds the very same configurations, changed or not.
    structure = tree, tuple(hash(config) for config in configs if isinstance(config, PreTrainedConfig))
    for length in range(start, longest):
        count, origins = (start, None) if length == start else (1, search.origins)
        logits, cache, draws = decode_step(structure, weights, draws, search.text, count, origins, given, cache)
        search, goes_on, has_nan = choose_tokens(search, _gathered(logits), key, options, rule)
        if has_nan:
            raise ValueError(f"The logits after {length} tokens are NaN, as past the last position. Ask for fewer.")
        if not goes_on:
            break
    nnx.update(model, draws)
    return search.result(options)
