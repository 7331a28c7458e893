"""MaxText's settings for a model, or the parameters and the fields of its configuration that have no counterpart.

The parameters choose MaxText's block, so a model under another name fits if it is built like one of the usual ones.
"""

import inspect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from maxagent.maxtext import layout
from maxagent.maxtext.protocol import Block, Decoder, Misfit

Fields = Mapping[str, Any]

_REQUIRED = (
    "num_hidden_layers num_attention_heads hidden_act rms_norm_eps rope_parameters max_position_embeddings"
).split()
_READ = (
    "model_type num_key_value_heads num_experts_per_tok norm_topk_prob sliding_window layer_types "
    # These show in the parameters, or in the fields above.
    "vocab_size hidden_size intermediate_size moe_intermediate_size head_dim num_experts num_local_experts "
    "attention_bias mlp_bias tie_word_embeddings decoder_sparse_step mlp_only_layers use_sliding_window "
    "max_window_layers "
    # These change no logits.
    "initializer_range use_cache pretraining_tp router_aux_loss_coef"
).split()
_TRAINING_ONLY = {
    "attention_dropout": "MaxText will train without dropout.",
    "router_jitter_noise": "MaxText will train without that noise.",
    "output_router_logits": "For a loss that balances the experts, set MaxText's load_balance_loss_weight.",
}
# MaxText's gelu is the approximation by tanh.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_LLAMA3_SCALING = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_GEMMA_EPSILON = 1e-6
_LONGEST_TRAINING_LENGTH = 2048  # MaxText's default.
_QUERY = "model.layers.0.self_attn.q_proj.weight"
_MLP = "model.layers.0.mlp.down_proj.weight"
_EXPERTS = "model.layers.0.mlp.experts.down_proj"
_USUAL = re.compile(
    r"(lm_head|model\.embed_tokens|model\.norm)\.weight|model\.layers\.\d+\.("
    r"(input|post_attention)_layernorm\.weight|self_attn\.([qkvo]_proj|[qk]_norm)\.weight|self_attn\.[qkv]_proj\.bias|"
    r"mlp\.(gate|gate_proj|up_proj|down_proj)\.weight|mlp\.experts\.(gate_up|down)_proj)"
)


class Parameter(NamedTuple):
    """A parameter's shape, and the class of the module that holds it."""

    shape: layout.Shape
    owner: str


Parameters = Mapping[str, Parameter]


def parameters_of(model: Any) -> dict[str, Parameter]:
    """Everything that a model's checkpoint holds, by its key."""
    owners = {path: type(module).__name__ for path, module in model.named_modules()}
    return {
        key: Parameter(tuple(variable.shape), owners.get(key.rpartition(".")[0], ""))
        for key, variable in model.state_dict().items()
    }


def fields_of(config: Any) -> dict[str, Any]:
    """The fields that a configuration's class declares. A config.json often has other keys, which nothing reads."""
    classes = itertools.takewhile(lambda cls: cls.__name__ != "PreTrainedConfig", type(config).__mro__)
    annotations = {name: str(kind) for cls in classes for name, kind in inspect.get_annotations(cls).items()}
    names = [name for name, kind in annotations.items() if "ClassVar" not in kind]
    return {name: getattr(config, name) for name in (*names, "model_type")}


def fit(fields: Fields, parameters: Parameters) -> Decoder | list[Misfit]:
    """The model as MaxText would describe it, with an untied head, or else all that stands in the way."""
    if not (layout.EMBEDDING in parameters and _QUERY in parameters and parameters.keys() & {_MLP, _EXPERTS}):
        return foreign_parameters(parameters) or [Misfit("model", "it lacks Llama's embedding, attention or gated MLP")]
    misfits = list(_field_misfits(fields))
    if absent := [name for name in _REQUIRED if fields.get(name) is None]:
        lacking = Misfit.of([f"config.{name}" for name in absent], "MaxText's settings need this, and it is not set")
        return [*foreign_parameters(parameters), lacking, *misfits]
    decoder = _decoder(fields, parameters)
    if decoder.decoder_block == "gemma" and decoder.normalization_layer_epsilon != _GEMMA_EPSILON:
        misfits.append(_field(fields, "rms_norm_eps", f"MaxText's Gemma always uses {_GEMMA_EPSILON}"))
    return [*_parameter_misfits(decoder, parameters), *misfits] or decoder


def training_notes(fields: Fields) -> list[str]:
    """What leaves the logits alone, but will not carry over to training in MaxText."""
    notes = [f"config.{name} is {fields[name]}. {note}" for name, note in _TRAINING_ONLY.items() if fields.get(name)]
    if window := _window(fields):
        notes.append(f"config.sliding_window is {window}. MaxText has no window, so keep max_target_length within it.")
    return notes


def foreign_parameters(parameters: Parameters) -> list[Misfit]:
    """The parameters that none of the usual decoders has."""
    keys = [key for key, parameter in parameters.items() if _is_layer_norm(parameter) or not _USUAL.fullmatch(key)]
    return _unplaced(keys, parameters)


def _decoder(fields: Fields, parameters: Parameters) -> Decoder:
    block, rope, heads = _block(fields, parameters), fields["rope_parameters"], fields["num_attention_heads"]
    vocabulary, width = parameters[layout.EMBEDDING].shape
    has_experts = _EXPERTS in parameters
    return Decoder(
        decoder_block=block,
        vocab_size=vocabulary,
        base_emb_dim=width,
        base_num_decoder_layers=fields["num_hidden_layers"],
        base_num_query_heads=heads,
        base_num_kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=parameters[_QUERY].shape[0] // heads,
        attention_bias=block == "qwen2",
        use_qk_norm=block.startswith("qwen3"),
        base_mlp_dim=parameters[_EXPERTS if has_experts else _MLP].shape[-1],
        mlp_activations=[_ACTIVATIONS.get(fields["hidden_act"], ""), "linear"],
        num_experts=parameters[_EXPERTS].shape[0] if has_experts else 1,
        num_experts_per_tok=fields.get("num_experts_per_tok", 1) if has_experts else 1,
        normalization_layer_epsilon=float(fields["rms_norm_eps"]),
        rope_type="llama3.1" if rope.get("rope_type") == "llama3" else "default",
        rope_max_timescale=int(rope.get("rope_theta", 0)),
        rope_linear_scaling_factor=float(rope["factor"]) if rope.get("rope_type") == "linear" else 1.0,
        logits_via_embedding=False,
        normalize_embedding_logits=block == "gemma",  # A tied head must undo the scale that is in Gemma's table.
        max_target_length=min(fields["max_position_embeddings"], _LONGEST_TRAINING_LENGTH),
    )


def _block(fields: Fields, parameters: Parameters) -> Block:
    normalises_queries = "model.layers.0.self_attn.q_norm.weight" in parameters
    if _EXPERTS in parameters:
        return "qwen3_moe" if normalises_queries else "mixtral"
    if normalises_queries:
        return "qwen3"
    if "model.layers.0.self_attn.q_proj.bias" in parameters:
        return "qwen2"
    if fields["model_type"] == "gemma":
        return "gemma"
    return "mistral" if fields["model_type"] == "mistral" else "llama2"


def _parameter_misfits(decoder: Decoder, parameters: Parameters) -> Iterator[Misfit]:
    shapes, block = layout.source_shapes(decoder), f"MaxText's {decoder.decoder_block} block"
    yield from _unplaced([key for key in parameters if key not in shapes], parameters)
    if absent := [key for key in shapes if key not in parameters]:
        yield Misfit.of(absent, f"{block} needs this, and the model lacks it")
    misshapen = defaultdict(list)
    for key, shape in shapes.items():
        if key in parameters and parameters[key].shape != shape:
            misshapen[f"its shape is {parameters[key].shape}, and {block} needs {shape}"].append(key)
    yield from (Misfit.of(keys, reason) for reason, keys in misshapen.items())


def _is_layer_norm(parameter: Parameter) -> bool:
    return parameter.owner.endswith("LayerNorm")


def _unplaced(keys: list[str], parameters: Parameters) -> list[Misfit]:
    """Group parameters that have no place in MaxText by the likeliest reason."""
    tables = [key for key, parameter in parameters.items() if parameter.owner.endswith("Embedding")]
    groups = defaultdict(list)
    for key in keys:
        if _is_layer_norm(parameters[key]):
            reason = "LayerNorm, where MaxText's Llama-style blocks have RMSNorm"
        elif key in tables[1:]:
            reason = "a second embedding table, where MaxText's Llama-style blocks have rotary positions"
        elif key.endswith(".bias"):
            reason = "a bias, which among MaxText's Llama-style blocks only Qwen2's query, key and value have"
        else:
            reason = "not a parameter of transformers' Llama, Mistral, Mixtral, Qwen2, Qwen3 or Gemma"
        groups[reason].append(key)
    return [Misfit.of(group, reason) for reason, group in groups.items()]


def _field(fields: Fields, name: str, reason: str) -> Misfit:
    return Misfit(f"config.{name}", f"it is {fields[name]!r}, and {reason}")


def _field_misfits(fields: Fields) -> Iterator[Misfit]:
    for name, value in fields.items():
        if value and name not in (*_REQUIRED, *_READ, *_TRAINING_ONLY) and not name.endswith("_token_id"):
            yield _field(fields, name, "maxagent knows no counterpart in MaxText")
    if fields.get("hidden_act", "silu") not in _ACTIVATIONS:
        yield _field(fields, "hidden_act", f"only these have counterparts: {', '.join(_ACTIVATIONS)}")
    if not fields.get("norm_topk_prob", True):
        yield _field(fields, "norm_topk_prob", "MaxText always makes the chosen experts' weights add up to 1")
    yield from _window_misfits(fields)
    if rope := fields.get("rope_parameters"):
        yield from _rope_misfits(rope)


def _window(fields: Fields) -> int | None:
    """The sliding window, if any layer uses it."""
    is_used = not fields.get("layer_types") or "sliding_attention" in fields["layer_types"]
    return fields.get("sliding_window") if is_used else None


def _window_misfits(fields: Fields) -> Iterator[Misfit]:
    if others := set(fields.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        yield Misfit(
            "config.layer_types", f"it has {min(others)}, and MaxText's Llama-style blocks have full attention"
        )
    if (window := _window(fields)) and window < (fields.get("max_position_embeddings") or math.inf):
        fix = f"If no sequence will be longer, set max_position_embeddings to {window} in config.json"
        yield _field(fields, "sliding_window", f"MaxText's Llama-style blocks attend to all earlier tokens. {fix}")


def _rope_misfits(rope: Fields) -> Iterator[Misfit]:
    def misfit(name: str, reason: str) -> Misfit:
        return Misfit(f"config.rope_parameters.{name}", f"it is {rope.get(name)!r}, and {reason}")

    if "rope_type" not in rope:
        yield Misfit("config.rope_parameters", "it differs between layers, and MaxText's Llama-style blocks are alike")
        return
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        yield misfit("rope_type", "maxagent converts only default, linear and llama3")
    if rope["rope_type"] == "llama3":
        for name, fixed in _LLAMA3_SCALING.items():
            if rope.get(name) != fixed:
                yield misfit(name, f"MaxText's Llama 3.1 scaling always uses {fixed}")
    if rope.get("partial_rotary_factor") not in (None, 1):
        yield misfit("partial_rotary_factor", "MaxText's Llama-style blocks rotate the whole of each head")
    if rope["rope_theta"] != int(rope["rope_theta"]):
        yield misfit("rope_theta", "MaxText takes only a whole number")
