"""Settings and parameters for transformers' own models. evals/post_training/maxtext.py runs the same inside MaxText."""

import dataclasses

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from maxagent.maxtext import fit, layout, reference

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6, "max_position_embeddings": 16384, "initializer_range": 0.3, "pad_token_id": 0}  # fmt: skip
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}  # fmt: skip
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
TOKENS = np.random.default_rng(0).integers(40, size=48)


def build(model_type, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def fitted(model):
    return fit.fit(fit.fields_of(model.config), fit.parameters_of(model))


def differences(model, decoder):
    weights = model.state_dict()
    arrays = dict(layout.converted(decoder, {key: weights[key].numpy() for key in weights}))
    logits = model(torch.tensor(TOKENS)[None]).logits[0].numpy()
    return reference.differing_parts(decoder, arrays, TOKENS, {}, logits)


@pytest.mark.parametrize(
    ("model_type", "settings", "block"),
    [
        ("llama", {"rope_parameters": LLAMA3, "a_key_that_nothing_reads": True}, "llama2"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0}, "hidden_act": "relu"}, "llama2"),
        ("mistral", {"sliding_window": 16384}, "mistral"),
        ("mixtral", EXPERTS, "mixtral"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}, "qwen2"),
        ("qwen3", {"rope_parameters": LLAMA3}, "qwen3"),
        ("qwen3_moe", dict(EXPERTS, moe_intermediate_size=12, norm_topk_prob=True), "qwen3_moe"),
        ("gemma", {}, "gemma"),
    ],
)  # fmt: skip
def test_the_converted_parameters_give_pytorchs_logits(model_type, settings, block):
    model = build(model_type, **settings)
    decoder = fitted(model)
    assert decoder.decoder_block == block
    assert differences(model, decoder) == []
    assert differences(model, dataclasses.replace(decoder, rope_type="default", rope_linear_scaling_factor=1.1))


def test_the_checkpoint_has_the_paths_and_shapes_that_maxtext_builds():
    model = build("mixtral", **EXPERTS)
    weights = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    assert {path: array.shape for path, array in layout.converted(fitted(model), weights)} == {
        "token_embedder/embedding": (40, 16),
        "decoder/logits_dense/kernel": (16, 40),
        "decoder/decoder_norm/scale": (16,),
        "decoder/layers/pre_self_attention_layer_norm/scale": (16, 3),
        "decoder/layers/post_self_attention_layer_norm/scale": (16, 3),
        "decoder/layers/self_attention/query/kernel": (16, 3, 4, 6),
        "decoder/layers/self_attention/key/kernel": (16, 3, 2, 6),
        "decoder/layers/self_attention/value/kernel": (16, 3, 2, 6),
        "decoder/layers/self_attention/out/kernel": (4, 3, 6, 16),
        "decoder/layers/MoeBlock_0/gate/kernel": (16, 3, 5),
        "decoder/layers/MoeBlock_0/wi_0": (5, 3, 16, 20),
        "decoder/layers/MoeBlock_0/wi_1": (5, 3, 16, 20),
        "decoder/layers/MoeBlock_0/wo": (5, 3, 20, 16),
    }
    assert weights == {}


@pytest.mark.parametrize(
    ("model_type", "settings", "part"),
    [
        ("llama", {"attention_bias": True}, "model.layers.*.self_attn.o_proj.bias"),
        ("llama", {"mlp_bias": True}, "model.layers.*.mlp.up_proj.bias"),
        ("llama", {"hidden_act": "gelu"}, "config.hidden_act"),
        ("llama", {"rope_parameters": dict(LLAMA3, factor=32.0)}, "config.rope_parameters.factor"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "config.rope_parameters.rope_type"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.5}}, "config.rope_parameters.rope_theta"),
        ("llama", {"partial_rotary_factor": 0.5}, "config.rope_parameters.partial_rotary_factor"),
        ("mistral", {"sliding_window": 4096}, "config.sliding_window"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}, "config.sliding_window"),
        ("qwen3_moe", dict(EXPERTS, moe_intermediate_size=12), "config.norm_topk_prob"),
        ("qwen3_moe", dict(EXPERTS, moe_intermediate_size=12, mlp_only_layers=[1]), "model.layers.*.mlp.experts.down_proj"),
        ("gemma", {"rms_norm_eps": 1e-5}, "config.rms_norm_eps"),
        ("gemma2", {}, "config.final_logit_softcapping"),
        ("olmo2", {}, "model.layers.*.self_attn.q_norm.weight"),
    ],
)  # fmt: skip
def test_what_has_no_counterpart_is_named(model_type, settings, part):
    assert part in [name for misfit in fitted(build(model_type, **settings)) for name in misfit.part.split(", ")]
