"""Generating, gradient checkpointing and resizing in migrated models, against transformers itself.

    python evals/migration/transformers_features.py [--published] [--keep FOLDER] [MODEL...]

It migrates small random models, loads transformers' weights into them, and compares. With `--published`, the migrated
classes then also load three checkpoints from Hugging Face. A migration that `FOLDER` already holds is used again.
"""

import argparse
import copy
import functools
import importlib
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

import maxagent

TEXT = "vocab_size=40, hidden_size=16, num_hidden_layers=2, initializer_range=0.4"
ATTENDING = f"{TEXT}, intermediate_size=20, num_attention_heads=2, num_key_value_heads=1, pad_token_id=0"
TWO_STACKS = (
    "vocab_size=40, d_model=16, encoder_layers=1, decoder_layers=2, encoder_attention_heads=2, init_std=0.4, "
    "decoder_attention_heads=2, encoder_ffn_dim=20, decoder_ffn_dim=20, dropout=0.0"
)
MODELS = {
    "LlamaForCausalLM": ATTENDING,
    "T5ForConditionalGeneration": "vocab_size=40, d_model=16, d_kv=6, d_ff=20, num_layers=2, num_heads=2, "
    "decoder_start_token_id=0, dropout_rate=0.0, initializer_factor=2.0",
    "BartForConditionalGeneration": f"{TWO_STACKS}, max_position_embeddings=32",
    "WhisperForConditionalGeneration": f"{TWO_STACKS}, num_mel_bins=8, max_source_positions=10, "
    "max_target_positions=24, pad_token_id=20, eos_token_id=20, bos_token_id=20, decoder_start_token_id=21, "
    "begin_suppress_tokens=[7, 20]",
    "BertForMaskedLM": f"{ATTENDING}, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0",
    "MambaForCausalLM": f"{TEXT}, state_size=4",
    "Mamba2ForCausalLM": f"{TEXT}, state_size=4, num_heads=4, head_dim=8, n_groups=2, chunk_size=4",
    "JambaForCausalLM": f"{ATTENDING}, attn_layer_period=2, attn_layer_offset=1, num_experts=1, mamba_d_state=4",
    "Wav2Vec2ForCTC": "vocab_size=12, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, "
    "intermediate_size=20, conv_dim=(8, 8), conv_stride=(3, 2), conv_kernel=(5, 3), num_conv_pos_embeddings=4, "
    "num_conv_pos_embedding_groups=2, mask_time_prob=0.0, layerdrop=0.0, hidden_dropout=0.0, activation_dropout=0.0, "
    "attention_dropout=0.0, final_dropout=0.0",
}
EXAMPLES = """import torch
import models


def inputs_of(model):
    torch.manual_seed(0)
    ids, mask = torch.randint(3, 40, (2, 7)), torch.tensor([[1] * 7, [0] * 2 + [1] * 5])
    if model.main_input_name == "input_features":
        return torch.randn(2, 8, 20), dict(labels=ids)
    if model.main_input_name == "input_values":
        labels = torch.tensor([[3, 3, 5, 1], [4, 2, -100, -100]])
        return torch.randn(2, 70), dict(attention_mask=mask.flip(1).repeat_interleave(10, 1), labels=labels)
    return ids * mask, dict(attention_mask=mask, labels=ids)


def examples():
    for build in models.BUILDERS:
        inputs, others = inputs_of(model := build())
        yield model, (inputs,), others
"""
SEARCHES: list[dict[str, Any]] = [
    {},
    {"num_beams": 3},
    {"num_beams": 4, "num_return_sequences": 2, "no_repeat_ngram_size": 2, "length_penalty": 2.0, "min_new_tokens": 3},
]
# As a multilingual checkpoint has them: the end, the start, two languages, two tasks, and timestamps from 28 on.
SPEECH_TOKENS = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 22, "<|fr|>": 23},
    "task_to_id": {"translate": 24, "transcribe": 25},
    "no_timestamps_token_id": 27,
    "max_initial_timestamp_index": 3,
    "suppress_tokens": [21, 22, 23, 24, 25, 26, 39],
    "max_length": 24,
}
TRANSCRIPTIONS: list[dict[str, Any]] = [
    {"language": "French", "task": "translate"},
    {"language": ["en", "<|fr|>"], "prompt_ids": torch.tensor([26, 3, 4])},
    {"return_timestamps": True},
    {"return_timestamps": True, "num_beams": 2},
]
ARTICLE = "summarize: The kernel ran all night on two cores. By morning it was faster, and it gave the same answers."
compilations: Counter[str] = Counter()


def as_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.detach().numpy() if torch.is_tensor(leaf) else leaf, tree)


def error_of(actual: Any, expected: Any) -> float:
    """The largest difference between two trees, as a share of the largest expected value."""
    pairs = jax.tree.map(lambda ours, theirs: np.abs(ours - theirs).max(), actual, expected := as_arrays(expected))
    return float(max(jax.tree.leaves(pairs)) / max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected)))


def generates_alike(original: Any, migrated: Any, inputs: Any, **options: Any) -> bool:
    """Whether the tokens are equal, with no more compilations of the model than for the prompt and for one step."""
    expected = original.generate(inputs, **options).tolist()
    compilations.clear()
    actual = migrated.generate(as_arrays(inputs), **as_arrays(options)).tolist()
    if actual != expected or compilations["jit(decode_step)"] > 2:
        print(f"  with {options}:\n  {expected} expected\n  {actual} after {compilations.most_common(2)}")
    return bool(actual == expected and compilations["jit(decode_step)"] <= 2)


def check_generation(original: Any, migrated: Any, inputs: Any, others: dict[str, Any]) -> bool:
    common = {"attention_mask": others.get("attention_mask"), "max_new_tokens": 10}
    if original.main_input_name == "input_features":
        calls = [(inputs, options) for options in (*SEARCHES[:2], *TRANSCRIPTIONS)]
        mask = (torch.arange(70) < torch.tensor([[70], [45]])).long()
        calls.append((torch.randn(2, 8, 70), {"attention_mask": mask}))
    else:  # Texts end with a token that the model does choose.
        common["eos_token_id"] = int(original.generate(inputs, **common)[0].tolist()[-10:][4])
        calls = [(inputs, options) for options in SEARCHES]
    results = [generates_alike(original, migrated, given, **common | options) for given, options in calls]
    print(f"  generate: {sum(results)} of {len(results)} calls give transformers' tokens")
    return all(results)


def check_checkpointing(original: Any, migrated: Any, inputs: Any, others: dict[str, Any]) -> bool:
    original.train().gradient_checkpointing_enable()
    expected = original(inputs, **others)
    expected.loss.backward()
    wanted = {name: weight.grad for name, weight in original.named_parameters() if weight.grad is not None}

    def loss_of(model: Any) -> Any:
        output = model(jnp.asarray(as_arrays(inputs)), **jax.tree.map(jnp.asarray, as_arrays(others)))
        return output.loss, output.logits

    def kept_bytes(model: Any) -> int:
        graph, weights, rest = nnx.split(model, nnx.Param, ...)

        def backward(weights: Any, rest: Any) -> Any:
            return jax.vjp(lambda weights: loss_of(nnx.merge(graph, weights, rest, copy=True))[0], weights)[1]

        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(backward, weights, rest)))

    before = kept_bytes(migrated.train())
    migrated.gradient_checkpointing_enable()
    after = kept_bytes(migrated)
    (loss, logits), gradients = nnx.jit(nnx.value_and_grad(loss_of, has_aux=True))(migrated)
    nnx.update(migrated, gradients)  # To read them by PyTorch's names.
    actual = {name: migrated.state_dict()[name][...] for name in wanted}
    errors = error_of(loss, expected.loss), error_of(logits, expected.logits), error_of(actual, wanted)
    print("  checkpointed: loss, logits and gradients off by {:.0e}, {:.0e} and {:.0e}".format(*errors), end="")
    print(f"; the backward pass keeps {after / before:.0%} of the bytes")
    return max(errors) < 1e-4 and after < before


def check_resizing(original: Any, migrated: Any, inputs: Any, others: dict[str, Any]) -> bool:
    errors = []
    for size, multiple in ((43, 8), (41, None)):
        original.resize_token_embeddings(size, multiple)
        migrated.resize_token_embeddings(size, multiple, rngs=nnx.Rngs(0))
        state = {key: variable[...] for key, variable in migrated.state_dict().items()}
        errors.append(error_of(state, dict(original.state_dict())))
    loss = nnx.jit(lambda model, inputs, others: model(inputs, **others).loss)(migrated, *as_arrays((inputs, others)))
    errors.append(error_of(loss, original(inputs, **others).loss))
    print(f"  resized: weights and loss off by {max(errors):.0e}")
    return max(errors) < 1e-3 and migrated.num_parameters() == original.num_parameters()


def check_small(name: str, folder: Path) -> bool:
    print(name)
    torch.manual_seed(0)
    original = getattr(importlib.import_module("models"), f"build_{name}")().eval()
    for bias in (parameter for key, parameter in original.named_parameters() if key.endswith("bias")):
        bias.data += 0.1 * torch.randn_like(bias)
    inputs, others = importlib.import_module("examples").inputs_of(original)
    if original.main_input_name == "input_features":
        original.generation_config = transformers.GenerationConfig(
            **original.generation_config.to_diff_dict() | SPEECH_TOKENS | {"_from_model_config": False}
        )
    original.save_pretrained(folder / name)
    checks = [check_generation] if original.can_generate() else []
    checks += [] if original.get_output_embeddings() is None else [check_resizing]
    load = getattr(importlib.import_module("transformers_jax"), name).from_pretrained
    results = [
        check(copy.deepcopy(original), load(folder / name), inputs, others) for check in (*checks, check_checkpointing)
    ]
    return all(results)


def published(class_name: str, name: str) -> tuple[Any, Any]:
    print(name)
    libraries = transformers, importlib.import_module("transformers_jax")
    original, migrated = (getattr(library, class_name).from_pretrained(name) for library in libraries)
    return original, migrated


def check_timed(original: Any, migrated: Any, inputs: Any, **options: Any) -> bool:
    is_alike, seconds = generates_alike(original, migrated, inputs, **options), []
    for call in (functools.partial(original.generate, inputs), functools.partial(migrated.generate, as_arrays(inputs))):
        start = time.monotonic()
        count = np.shape(call(**options))[1]
        seconds.append(time.monotonic() - start)
    print(f"  {options}: {count} tokens, equal: {is_alike}; again in {seconds[1]:.1f} s, PyTorch {seconds[0]:.1f} s")
    return is_alike


@torch.no_grad()
def check_published() -> bool:
    """The sound is a rising tone, not speech, so that no recording is needed."""
    ids = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")(ARTICLE, return_tensors="pt").input_ids
    models = published("T5ForConditionalGeneration", "google-t5/t5-small")
    results = [check_timed(*models, ids, max_new_tokens=40, **options) for options in ({}, SEARCHES[2])]
    sound = np.sin(np.linspace(0, 200, 48_000) ** 2).astype(np.float32)
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    models = published("WhisperForConditionalGeneration", "openai/whisper-tiny")
    for options in ({}, {"language": "english", "return_timestamps": True, "num_beams": 2}):
        results.append(check_timed(*models, features, max_new_tokens=24, **options))
    original, migrated = published("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h")
    inputs = torch.from_numpy(sound[None, :16_000]), torch.tensor([[11, 5, 15, 15, 8]])
    expected = original(inputs[0], labels=inputs[1])
    actual = nnx.jit(lambda model, sound, labels: model(sound, labels=labels))(migrated, *as_arrays(inputs))
    errors = error_of(actual.loss, expected.loss), error_of(actual.logits, expected.logits)
    print("  loss and logits off by {:.0e} and {:.0e}".format(*errors))
    return all(results) and max(errors) < 1e-3


def migrate(names: list[str], folder: Path) -> bool:
    builders = "".join(
        f"\n\ndef build_{name}():\n    return transformers.{name}(transformers.{name}.config_class({MODELS[name]}))\n"
        for name in names
    )
    listed = ", ".join(f"build_{name}" for name in names)
    (folder / "models.py").write_text(f"import transformers\n{builders}\n\nBUILDERS = [{listed}]\n")
    (folder / "examples.py").write_text(EXAMPLES)
    paths = {"examples": folder / "examples.py", "runs": folder / "runs"}
    modules = maxagent.migrate(folder / "models.py", folder / "out", include=["transformers"], **paths).modules
    failures = [module for module in modules if module.status != "verified" or not module.jittable]
    print(f"{len(modules) - len(failures)} of {len(modules)} modules verify under jit")
    for module in failures:
        print(f"  {module.name}: {module.status}, {module.reason}")
    return not failures


def main(folder: Path, names: list[str], with_published: bool) -> bool:
    folder.mkdir(exist_ok=True)
    results = [] if (folder / "out").exists() else [migrate(names, folder)]
    sys.path += [str(folder), str(folder / "out")]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **about: compilations.update([str(about["fun_name"])] if "backend_compile" in event else [])
    )
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results += [check_small(name, folder) for name in names]
    return all([*results, not with_published or check_published()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        agrees = main(arguments.keep or Path(scratch), arguments.models or list(MODELS), arguments.published)
    sys.exit(0 if agrees else 1)
