"""Whether a model with LoRA adapters, saved by `save_pretrained`, gives the same logits in transformers.

    python evals/post_training/merged_export.py [--older-python PYTHON]

It migrates seven small architectures with random weights, and loads SmolLM2-135M into the migrated Llama. Two rules of
different rank and alpha adapt every layer that qwix reaches, tied heads too. The export without adapters must also have
the keys, tensors and configuration that transformers itself saved. PYTHON is one that has transformers 4, such as
sglang-jax's, which must read the same rotary settings. The exit status is 1 if anything differs. SmolLM2 is also tried
in float64, which shows how much of its difference is rounding.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file

import maxagent

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4
TOKENS = np.array([[5, 9, 3, 7, 11, 2, 40, 33, 8, 1]])
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2}
LLAMA3_SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GPT2_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
# By class: the sizes, and the rotary settings in transformers 4's words.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "LlamaForCausalLM": (
        GROUPED | {"tie_word_embeddings": True},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3_SCALING | {"original_max_position_embeddings": 16}},
    ),
    "MixtralForCausalLM": (GROUPED | {"num_local_experts": 4}, {"rope_theta": 400.0}),
    "GPT2LMHeadModel": ({"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4} | GPT2_TOKENS, {}),
    "Qwen2ForCausalLM": (GROUPED, {"rope_theta": 300.0}),
    "Gemma3ForCausalLM": (
        GROUPED | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        {"rope_theta": 700.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "GPTNeoXForCausalLM": (SIZES, {"rotary_pct": 0.5, "rotary_emb_base": 200}),
    "BertForMaskedLM": (SIZES, {}),
}
SOURCE = f"""from transformers import {", ".join(MODELS)}

CLASSES = [{", ".join(MODELS)}]
"""
EXAMPLES = f"""import torch
from models import CLASSES


def examples():
    for cls, (sizes, rotary) in zip(CLASSES, {list(MODELS.values())}):
        yield cls(cls.config_class(**sizes, **rotary)), (torch.randint(64, (2, 9)),), {{}}
"""
READ_CONFIG = "import sys, transformers; print(transformers.AutoConfig.from_pretrained(sys.argv[1]).to_json_string(0))"


def with_adapters(model: Any, spread: float) -> Any:
    """The model under LoRA, with adapters of this standard deviation in place of trained ones."""
    rules = [qwix.LoraRule(module_path=".*(q_proj|c_attn|query)", rank=2, alpha=8), qwix.LoraRule(rank=4, alpha=2)]
    provider = qwix.LoraProvider(rules)
    adapted = qwix.apply_lora_to_model(model, provider, jnp.asarray(TOKENS), rngs=nnx.Rngs(0))
    random = np.random.default_rng(0)
    for key, variable in adapted.state_dict().items():
        if key.endswith("_lora_b"):
            variable[...] = random.normal(0, spread, variable.shape).astype(variable.dtype)
    return adapted


def logits_agree(name: str, source: str | Path, folder: Path, spread: float, dtype: str = "float32") -> bool:
    logits_of = nnx.jit(lambda model: model(jnp.asarray(TOKENS)).logits)
    base = getattr(importlib.import_module("transformers_jax"), name).from_pretrained(source, dtype=dtype)
    adapted = with_adapters(base, spread)
    adapted.save_pretrained(folder)
    loaded, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    expected = np.asarray(logits_of(adapted))
    error = np.abs(loaded(torch.tensor(TOKENS)).logits.detach().numpy() - expected).max()
    effect = np.abs(logits_of(base) - expected).max()
    print(
        f"{Path(source).name}, {dtype}: logits of up to {np.abs(expected).max():.1f} are off by {error:.1e}; ", end=""
    )
    print(f"the adapters move them by {effect:.1f}")
    return bool(error <= TOLERANCE < effect / 100 and not any(report.values()))


def folders_agree(theirs: Path, ours: Path) -> bool:
    first, second = (load_file(folder / "model.safetensors") for folder in (theirs, ours))
    configs = [transformers.AutoConfig.from_pretrained(folder).to_diff_dict() for folder in (theirs, ours)]
    same_tensors = first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
    return same_tensors and configs[0] == configs[1]


def main(scratch: Path, older_python: str | None) -> int:
    (scratch / "models.py").write_text(SOURCE)
    (scratch / "examples.py").write_text(EXAMPLES)
    paths = {"examples": scratch / "examples.py", "runs": scratch / "runs"}
    maxagent.migrate(scratch / "models.py", scratch / "out", include=["transformers"], verify=False, **paths)
    sys.path.insert(0, str(scratch / "out"))
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    checks = {}
    for name, (sizes, rotary) in MODELS.items():
        cls, theirs, ours = getattr(transformers, name), scratch / name, scratch / f"{name}-plain"
        cls(cls.config_class(**sizes, **json.loads(json.dumps(rotary)), initializer_range=0.2)).save_pretrained(theirs)
        getattr(importlib.import_module("transformers_jax"), name).from_pretrained(theirs).save_pretrained(ours)
        checks[f"{name}'s folder"] = folders_agree(theirs, ours)
        checks[f"{name}'s logits"] = logits_agree(name, theirs, scratch / f"{name}-merged", 0.05)
        if older_python and rotary:
            read = json.loads(subprocess.check_output([older_python, "-c", READ_CONFIG, ours]))
            checks[f"{name} in transformers 4"] = all(read.get(word) == value for word, value in rotary.items())
    checks["SmolLM2"] = logits_agree("LlamaForCausalLM", SMOLLM2, scratch / "smollm2", 0.01)
    with jax.enable_x64():
        checks["SmolLM2 in float64"] = logits_agree("LlamaForCausalLM", SMOLLM2, scratch / "smollm2", 0.01, "float64")
    failed = [check for check, passed in checks.items() if not passed]
    print(f"{len(checks) - len(failed)} of {len(checks)} checks pass", *failed, sep="\nFailed: ")
    return 1 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--older-python", metavar="PYTHON")
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary), parser.parse_args().older_python))
