"""MaxText's arithmetic in NumPy, to find the parts of a model whose code computes something else.

Parameters and configuration cannot show that, say after an edit. Each part gets the input that the model's own part
got, so a difference shows where it arises and nowhere after.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from maxagent.maxtext import layout
from maxagent.maxtext.protocol import Decoder, Misfit

_TOLERANCE = 1e-3  # Of a token's largest feature.
_ROUTER_MARGIN = 1e-4
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}

Arrays = Mapping[str, np.ndarray]


class Call(NamedTuple):
    """What a module took and gave, each of the shape (tokens, features)."""

    input: np.ndarray
    output: np.ndarray


def watched_paths(decoder: Decoder) -> set[str]:
    """The modules whose calls `differing_parts` compares."""
    parts = "input_layernorm", "self_attn", "post_attention_layernorm", "mlp"
    layers = range(decoder.base_num_decoder_layers)
    return {"model.norm", *(f"model.layers.{layer}.{part}" for layer in layers for part in parts)}


def differing_parts(
    decoder: Decoder, arrays: Mapping[str, Any], tokens: np.ndarray, calls: Mapping[str, Call], logits: np.ndarray
) -> list[Misfit]:
    """Compare a model's `calls` and `logits` on `tokens` with what MaxText would make of the converted `arrays`."""
    block = f"MaxText's {decoder.decoder_block} block"
    paths_by_reason = defaultdict(list)

    def part(path: str, function: Callable[..., np.ndarray], weights: Any, x: np.ndarray) -> Call:
        if path not in calls:
            return Call(x, function(decoder, weights, x))
        call = calls[path]
        if _differs(x, call.input):
            paths_by_reason[f"the code just before it gives it another input than {block} does"].append(path)
        if call.input.shape != x.shape:
            return Call(x, x)
        if _differs(function(decoder, weights, call.input), call.output):
            paths_by_reason[f"its code computes something else than {block} does"].append(path)
        return call if call.output.shape == x.shape else Call(x, x)

    arrays = {path: np.asarray(array) for path, array in arrays.items()}
    before_attention, before_mlp = layout.norm_names(decoder)
    mlp = _experts if decoder.num_experts > 1 else _mlp
    x = arrays["token_embedder/embedding"][tokens]
    for layer in range(decoder.base_num_decoder_layers):
        prefix, weights = f"model.layers.{layer}", _layer_of(arrays, layer)
        x, normed = part(f"{prefix}.input_layernorm", _norm, weights[f"{before_attention}/scale"], x)
        x = x + part(f"{prefix}.self_attn", _attention, weights, normed).output
        x, normed = part(f"{prefix}.post_attention_layernorm", _norm, weights[f"{before_mlp}/scale"], x)
        x = x + part(f"{prefix}.mlp", mlp, weights, normed).output
    normed = part("model.norm", _norm, arrays["decoder/decoder_norm/scale"], x).output
    if _differs(_head(decoder, arrays, normed), logits):
        paths_by_reason["the logits are not the plain product with its weight, as they are in MaxText"].append(
            "lm_head"
        )
    return [Misfit.of(paths, reason) for reason, paths in paths_by_reason.items()]


def _differs(expected: np.ndarray, actual: np.ndarray) -> bool:
    """A token whose expected features are NaN is not compared."""
    if expected.shape != actual.shape:
        return True
    return bool((np.abs(expected - actual).max(-1) > _TOLERANCE * np.abs(expected).max(-1)).any())


def _layer_of(arrays: Arrays, layer: int) -> Arrays:
    prefix = "decoder/layers/"
    stacks = {path.removeprefix(prefix): array for path, array in arrays.items() if path.startswith(prefix)}
    return {path: np.moveaxis(stack, layout.LAYER_AXIS, 0)[layer] for path, stack in stacks.items()}


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _norm(decoder: Decoder, scale: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + decoder.normalization_layer_epsilon) * scale


def _rotated(decoder: Decoder, x: np.ndarray) -> np.ndarray:
    """`x` has the shape (tokens, heads, features)."""
    half = decoder.head_dim // 2
    frequencies = float(decoder.rope_max_timescale) ** -(np.arange(half) / half) / decoder.rope_linear_scaling_factor
    first, second = slice(0, half, 1), slice(half, 2 * half, 1)
    if decoder.rope_type == "llama3.1":
        kept = np.clip((8192 * frequencies / (2 * np.pi) - 1) / 3, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / 8)
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    angles = np.arange(len(x))[:, None, None] * frequencies
    result = np.empty_like(x)
    result[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    result[..., second] = x[..., second] * np.cos(angles) + x[..., first] * np.sin(angles)
    return result


def _attention(decoder: Decoder, weights: Arrays, x: np.ndarray) -> np.ndarray:
    def projected(name: str) -> np.ndarray:
        heads = np.tensordot(x, weights[f"self_attention/{name}/kernel"], 1)
        if decoder.attention_bias:
            heads = heads + weights[f"self_attention/{name}/bias"]
        if name != "value":
            if decoder.use_qk_norm:
                heads = _norm(decoder, weights[f"self_attention/{name}_norm/scale"], heads)
            heads = _rotated(decoder, heads)
        return heads.swapaxes(0, 1).repeat(decoder.base_num_query_heads // heads.shape[1], axis=0)

    scores = projected("query") @ projected("key").mT
    if decoder.decoder_block.startswith("qwen"):
        scores = scores * decoder.head_dim**-0.5
    mixed = _softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf)) @ projected("value")
    return np.tensordot(mixed.swapaxes(0, 1), weights["self_attention/out/kernel"], 2)


def _gated(decoder: Decoder, x: np.ndarray, gate: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
    return (_ACTIVATIONS[decoder.mlp_activations[0]](x @ gate) * (x @ up)) @ down


def _mlp(decoder: Decoder, weights: Arrays, x: np.ndarray) -> np.ndarray:
    return _gated(decoder, x, *(weights[f"mlp/{name}/kernel"] for name in ("wi_0", "wi_1", "wo")))


def _experts(decoder: Decoder, weights: Arrays, x: np.ndarray) -> np.ndarray:
    block, count = layout.experts_name(decoder), decoder.num_experts_per_tok
    scores = x @ weights[f"{block}/gate/kernel"]
    ranking = np.argsort(-scores, axis=-1)
    ranked = np.take_along_axis(scores, ranking, axis=-1)
    shares, result = _softmax(ranked[:, :count]), np.zeros_like(x)
    for expert in range(decoder.num_experts):
        rows, ranks = np.nonzero(ranking[:, :count] == expert)
        matrices = (weights[f"{block}/{name}"][expert] for name in ("wi_0", "wi_1", "wo"))
        result[rows] += shares[rows, ranks, None] * _gated(decoder, x[rows], *matrices)
    if count < decoder.num_experts:  # Between two experts that nearly tie, rounding decides.
        result[ranked[:, count - 1] - ranked[:, count] < _ROUTER_MARGIN * np.abs(scores).max(-1)] = np.nan
    return result


def _head(decoder: Decoder, arrays: Arrays, x: np.ndarray) -> np.ndarray:
    if not decoder.logits_via_embedding:
        return x @ arrays["decoder/logits_dense/kernel"]
    logits = x @ arrays["token_embedder/embedding"].T
    return logits / decoder.base_emb_dim**0.5 if decoder.normalize_embedding_logits else logits
