"""Small models of timm and transformers, migrated with `--include` by rules alone.

    python evals/migration/architectures.py [GROUP...]

The groups are `timm`, `core`, `held-out` and `more`. The rules were written against all but `held-out`.
"""

import sys
import tempfile
import time
from pathlib import Path

import maxagent

TEXT = "vocab_size=99, hidden_size=48, intermediate_size=56, num_hidden_layers=2, num_attention_heads=4, pad_token_id=0"
GROUPED = f"{TEXT}, num_key_value_heads=2"
VISION = "hidden_size=48, intermediate_size=56, num_hidden_layers=2, num_attention_heads=4, image_size=32, patch_size=8"
TWO_STACKS = (
    "vocab_size=99, d_model=48, encoder_layers=1, decoder_layers=2, encoder_attention_heads=4, "
    "decoder_attention_heads=4, encoder_ffn_dim=40, decoder_ffn_dim=40"
)
# The second row is padded, and a model with a head also computes its loss.
ENCODE, PREDICT = "(ids,), dict(attention_mask=mask)", "(ids,), dict(attention_mask=mask, labels=ids)"
SEE = "(torch.randn(2, 3, 32, 32),), {}"

TIMM = {
    "ResNet": "'resnet18', num_classes=7",
    "VisionTransformer": "'vit_tiny_patch16_224', img_size=64, depth=2, num_classes=7, drop_path_rate=0.1",
    "ConvNeXt": "'convnext_tiny', depths=(1, 1, 2, 1), dims=(16, 24, 32, 40), num_classes=7",
    "EfficientNet": "'efficientnet_b0', num_classes=7",
    "MobileNetV3": "'mobilenetv3_small_050', num_classes=7",
    "RegNet": "'regnety_002', num_classes=7",
    "MlpMixer": "'mixer_s32_224', img_size=64, num_classes=7",
    "SwinTransformer": "'swin_tiny_patch4_window7_224', img_size=64, window_size=4, embed_dim=12, depths=(2, 1), "
    "num_heads=(2, 2), num_classes=7",
}
TRANSFORMERS = {
    "core": {
        "BertModel": (TEXT, ENCODE),
        "GPT2LMHeadModel": ("vocab_size=99, n_embd=48, n_layer=2, n_head=4", PREDICT),
        "LlamaForCausalLM": (GROUPED, PREDICT),
        "MixtralForCausalLM": (f"{GROUPED}, num_local_experts=4, output_router_logits=True", PREDICT),
        "Qwen3MoeForCausalLM": (f"{GROUPED}, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=24", PREDICT),
    },
    "held-out": {
        "MistralForCausalLM": (f"{GROUPED}, sliding_window=3", PREDICT),
        "Qwen2ForCausalLM": (GROUPED, PREDICT),
        "Gemma2ForCausalLM": (f"{GROUPED}, head_dim=8, sliding_window=3", PREDICT),
        "Phi3ForCausalLM": (GROUPED, PREDICT),
        "GPTNeoXForCausalLM": (f"{TEXT}, rotary_pct=0.5", PREDICT),
        "OPTForCausalLM": (f"{TEXT}, ffn_dim=56, word_embed_proj_dim=24", PREDICT),
        "RobertaForMaskedLM": (TEXT, PREDICT),
        "DistilBertModel": ("vocab_size=99, dim=48, hidden_dim=56, n_layers=2, n_heads=4", ENCODE),
        "T5ForConditionalGeneration": (
            "vocab_size=99, d_model=48, d_kv=10, d_ff=56, num_layers=2, num_heads=4, decoder_start_token_id=0",
            PREDICT,
        ),
        "ViTForImageClassification": (VISION, SEE),
    },
    "more": {
        "Gemma3ForCausalLM": (f"{GROUPED}, head_dim=8, sliding_window=3", PREDICT),
        "DeepseekV3ForCausalLM": (
            f"{TEXT}, num_key_value_heads=4, n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=2, "
            "moe_intermediate_size=16, first_k_dense_replace=1, kv_lora_rank=12, q_lora_rank=20, qk_rope_head_dim=8, "
            "qk_nope_head_dim=6, v_head_dim=10",
            PREDICT,
        ),
        "GptOssForCausalLM": (f"{GROUPED}, head_dim=8, num_local_experts=4, num_experts_per_tok=2", PREDICT),
        "FalconForCausalLM": ("vocab_size=99, hidden_size=48, num_hidden_layers=2, num_attention_heads=4", PREDICT),
        "BloomForCausalLM": ("vocab_size=99, hidden_size=48, n_layer=2, n_head=4", PREDICT),
        "GPTJForCausalLM": ("vocab_size=99, n_embd=48, n_layer=2, n_head=4, rotary_dim=8", PREDICT),
        "BartForConditionalGeneration": (TWO_STACKS, PREDICT),
        "WhisperForConditionalGeneration": (
            f"{TWO_STACKS}, num_mel_bins=8, max_source_positions=10, pad_token_id=0, decoder_start_token_id=1",
            "(torch.randn(2, 8, 20),), dict(labels=ids)",
        ),
        "ModernBertForMaskedLM": (f"{TEXT}, local_attention=4", PREDICT),
        "AlbertModel": (f"{TEXT}, embedding_size=16", ENCODE),
        "DebertaV2Model": (f"{TEXT}, relative_attention=True, position_buckets=8, pos_att_type='p2c|c2p'", ENCODE),
        "MPNetModel": (TEXT, ENCODE),
        "CLIPModel": (
            f"text_config=dict({TEXT}), vision_config=dict({VISION}), projection_dim=16",
            "(ids, torch.randn(2, 3, 32, 32)), dict(attention_mask=mask)",
        ),
        "Dinov2Model": (VISION, SEE),
        "SwinForImageClassification": (
            "image_size=32, patch_size=2, embed_dim=12, depths=[2, 1], num_heads=[2, 2], window_size=4",
            SEE,
        ),
        "ResNetForImageClassification": ("embedding_size=8, hidden_sizes=[16, 24], depths=[1, 1]", SEE),
    },
}
EXAMPLES = """import torch
import models


def examples():
    ids, mask = torch.randint(3, 99, (2, 7)), torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
"""


def models_of(group: str) -> dict[str, tuple[str, str]]:
    """By class: the code that builds it, and that of its arguments."""
    if group == "timm":
        return {
            name: (f"timm.create_model({arguments})", "(torch.randn(2, 3, 64, 64),), {}")
            for name, arguments in TIMM.items()
        }
    return {
        name: (f"transformers.{name}(transformers.{name}.config_class({settings}))", arguments)
        for name, (settings, arguments) in TRANSFORMERS[group].items()
    }


def run(group: str, folder: Path) -> None:
    library, models = "timm" if group == "timm" else "transformers", models_of(group)
    factories = "".join(f"\n\ndef build_{name}():\n    return {code}\n" for name, (code, _) in models.items())
    (folder / "models.py").write_text(f"import {library}\n{factories}")
    lines = "".join(f"    yield models.build_{name}(), {arguments}\n" for name, (_, arguments) in models.items())
    (folder / "examples.py").write_text(EXAMPLES + lines)
    start = time.monotonic()
    result = maxagent.migrate(
        folder / "models.py", folder / "out", examples=folder / "examples.py", include=[library], runs=folder / "runs"
    )
    verified = 0
    for name in models:
        top = next(module for module in result.modules if module.name == name)
        failures = [
            module
            for module in result.modules
            if module.file == top.file and module.status in ("mismatch", "unsupported")
        ]
        verified += top.status == "verified" and not failures
        print(f"{name}: {top.status}, {top.reason}; {top.precision}")
    print(f"{group}: {verified} of {len(models)} verify, in {time.monotonic() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ["timm", *TRANSFORMERS]:
        with tempfile.TemporaryDirectory() as scratch:
            run(chosen, Path(scratch))
