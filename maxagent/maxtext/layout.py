"""Where each parameter of a decoder with transformers' names goes in MaxText's checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from maxagent.maxtext.protocol import Decoder

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER_AXIS = 1  # MaxText scans over its layers, and stacks their parameters along this axis.

Shape = tuple[int, ...]
Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Row:
    """A parameter's key and shape, and what makes each of MaxText's arrays from it. `{}` is the number of a layer."""

    key: str
    shape: Shape
    targets: dict[str, Transform]


def source_shapes(decoder: Decoder) -> dict[str, Shape]:
    """Every parameter that `converted` takes."""
    layers = range(decoder.base_num_decoder_layers)
    return {row.key.format(layer): row.shape for row in _rows(decoder) for layer in layers}


def converted(decoder: Decoder, weights: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """MaxText's float32 arrays by their paths. Each tensor leaves `weights` as it is used, which frees its memory."""
    count = decoder.base_num_decoder_layers
    for row in _rows(decoder):
        if "{}" not in row.key:
            tensor = np.asarray(weights.pop(row.key), np.float32)
            yield from ((path, transform(tensor)) for path, transform in row.targets.items())
            continue
        stacks: dict[str, np.ndarray] = {}
        for layer in range(count):
            tensor = np.asarray(weights.pop(row.key.format(layer)), np.float32)
            for path, transform in row.targets.items():
                array = transform(tensor)
                if layer == 0:
                    stacks[path] = np.empty((*array.shape[:LAYER_AXIS], count, *array.shape[LAYER_AXIS:]), np.float32)
                np.moveaxis(stacks[path], LAYER_AXIS, 0)[layer] = array
        yield from ((f"decoder/layers/{path}", stacks.pop(path)) for path in row.targets)


def can_stay_tied(decoder: Decoder, embedding: Any) -> bool:
    """Whether MaxText's tied head, which rounds the table to bfloat16 under every setting, would change nothing."""
    table = _embedding_table(decoder, np.asarray(embedding, np.float32))
    return np.array_equal(table, table.astype(ml_dtypes.bfloat16))


def norm_names(decoder: Decoder) -> tuple[str, str]:
    """The names of a layer's norms before its attention and before its MLP."""
    if decoder.decoder_block == "gemma":
        return "pre_self_attention_norm", "pre_ffw_norm"
    return "pre_self_attention_layer_norm", "post_self_attention_layer_norm"


def experts_name(decoder: Decoder) -> str:
    return "MoeBlock_0" if decoder.decoder_block == "mixtral" else "moe_block"


def _embedding_table(decoder: Decoder, weight: np.ndarray) -> np.ndarray:
    """Gemma scales its embeddings, and MaxText does not."""
    return weight * decoder.base_emb_dim**0.5 if decoder.decoder_block == "gemma" else weight


def _rows(decoder: Decoder) -> list[_Row]:
    width, table = decoder.base_emb_dim, (decoder.vocab_size, decoder.base_emb_dim)
    before_attention, before_mlp = norm_names(decoder)

    def scale(weight: np.ndarray) -> np.ndarray:
        return weight + 1 if decoder.decoder_block == "gemma" else weight

    layer = [
        _Row("input_layernorm.weight", (width,), {f"{before_attention}/scale": scale}),
        _Row("post_attention_layernorm.weight", (width,), {f"{before_mlp}/scale": scale}),
        *_attention_rows(decoder),
        *(_expert_rows(decoder) if decoder.num_experts > 1 else _mlp_rows(decoder)),
    ]
    return [
        _Row(EMBEDDING, table, {"token_embedder/embedding": lambda weight: _embedding_table(decoder, weight)}),
        _Row(HEAD, table, {} if decoder.logits_via_embedding else {"decoder/logits_dense/kernel": np.transpose}),
        _Row("model.norm.weight", (width,), {"decoder/decoder_norm/scale": scale}),
        *(_Row(f"model.layers.{{}}.{row.key}", row.shape, row.targets) for row in layer),
    ]


def _attention_rows(decoder: Decoder) -> list[_Row]:
    width, size = decoder.base_emb_dim, decoder.head_dim
    queries, keys = decoder.base_num_query_heads * size, decoder.base_num_kv_heads * size
    # Only Qwen's blocks divide the scores by the root of a head's size. The others expect that in the weights.
    query_scale = 1.0 if decoder.decoder_block.startswith("qwen") else size**-0.5
    # transformers rotates feature i with feature i + size / 2. MaxText's Llama 3.1 rotates neighbours.
    order = np.arange(size).reshape(2, -1).T.ravel() if decoder.rope_type == "llama3.1" else np.arange(size)

    def value(tensor: np.ndarray) -> np.ndarray:
        return tensor.T.reshape(*tensor.shape[1:], -1, size)

    def key(tensor: np.ndarray) -> np.ndarray:
        return value(tensor)[..., order]

    def query(tensor: np.ndarray) -> np.ndarray:
        return key(tensor) * query_scale

    def out(weight: np.ndarray) -> np.ndarray:
        return weight.T.reshape(-1, size, width)

    rows = [_Row("self_attn.o_proj.weight", (width, queries), {"self_attention/out/kernel": out})]
    for name, features, transform in (("query", queries, query), ("key", keys, key), ("value", keys, value)):
        source, target = f"self_attn.{name[0]}", f"self_attention/{name}"
        rows.append(_Row(f"{source}_proj.weight", (features, width), {f"{target}/kernel": transform}))
        if decoder.attention_bias:
            rows.append(_Row(f"{source}_proj.bias", (features,), {f"{target}/bias": transform}))
        if decoder.use_qk_norm and name != "value":
            rows.append(_Row(f"{source}_norm.weight", (size,), {f"{target}_norm/scale": lambda weight: weight[order]}))
    return rows


def _mlp_rows(decoder: Decoder) -> list[_Row]:
    width, hidden = decoder.base_emb_dim, decoder.base_mlp_dim
    return [
        _Row("mlp.gate_proj.weight", (hidden, width), {"mlp/wi_0/kernel": np.transpose}),
        _Row("mlp.up_proj.weight", (hidden, width), {"mlp/wi_1/kernel": np.transpose}),
        _Row("mlp.down_proj.weight", (width, hidden), {"mlp/wo/kernel": np.transpose}),
    ]


def _expert_rows(decoder: Decoder) -> list[_Row]:
    count, width, hidden, block = decoder.num_experts, decoder.base_emb_dim, decoder.base_mlp_dim, experts_name(decoder)
    halves: dict[str, Transform] = {
        f"{block}/wi_0": lambda weight: weight[:, :hidden].mT,
        f"{block}/wi_1": lambda weight: weight[:, hidden:].mT,
    }
    return [
        _Row("mlp.gate.weight", (count, width), {f"{block}/gate/kernel": np.transpose}),
        _Row("mlp.experts.gate_up_proj", (count, 2 * hidden, width), halves),
        _Row("mlp.experts.down_proj", (count, width, hidden), {f"{block}/wo": np.matrix_transpose}),
    ]
