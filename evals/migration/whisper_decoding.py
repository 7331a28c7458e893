"""openai/whisper, migrated with no flags and no edits, decodes a recording to the tokens that PyTorch does.

    python evals/migration/whisper_decoding.py WHISPER [OUT]

WHISPER is a checkout. It needs ffmpeg, tiktoken, numba and more-itertools, and downloads openai/whisper-tiny from
huggingface.co. OUT, if it exists, is a migration to reuse.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import maxagent

MODEL = "openai/whisper-tiny"
# From transformers' names for the weights to the repository's.
RENAMES = [
    (r"^model\.", ""),
    (r"\.layers\.", ".blocks."),
    (r"self_attn_layer_norm", "attn_ln"),
    (r"encoder_attn_layer_norm", "cross_attn_ln"),
    (r"final_layer_norm", "mlp_ln"),
    (r"self_attn", "attn"),
    (r"encoder_attn", "cross_attn"),
    *((f"{short}_proj", name) for short, name in [("q", "query"), ("k", "key"), ("v", "value"), ("out", "out")]),
    (r"fc1", "mlp.0"),
    (r"fc2", "mlp.2"),
    (r"encoder\.layer_norm", "encoder.ln_post"),
    (r"decoder\.layer_norm", "decoder.ln"),
    (r"embed_positions\.weight", "positional_embedding"),
    (r"embed_tokens", "token_embedding"),
]
# What the repository's README shows. It runs unchanged on both sides.
USAGE = """
import json, sys, time, whisper

checkpoint, recording = sys.argv[1:]
model = whisper.load_model(checkpoint)
audio = whisper.load_audio(recording)
mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(audio), n_mels=model.dims.n_mels)

def language():
    probabilities = model.detect_language(mel)[1]
    return sorted(probabilities, key=probabilities.get)[-3:]

def decode(**options):
    result = whisper.decode(model, mel, whisper.DecodingOptions(fp16=False, **options))
    return result.tokens, result.text

def transcribe(waveform, **options):
    segments = model.transcribe(waveform, temperature=0, **options)["segments"]
    words = [(word["word"], word["start"], word["end"]) for each in segments for word in each.get("words", [])]
    return [(each["tokens"], each["start"], each["end"]) for each in segments], words

for name, run in {
    "language": language,
    "greedy": decode,
    "beam search": lambda: decode(beam_size=3),
    "transcribe, with the times of words": lambda: transcribe(audio, word_timestamps=True),
    "silence": lambda: transcribe(0 * audio, language="en"),
}.items():
    start = time.monotonic()
    print(json.dumps([name, run(), time.monotonic() - start]), flush=True)
print(json.dumps(["uses PyTorch", "torch" in sys.modules, 0]))
"""


def write_checkpoint(file):
    """The weights in the format that `whisper.load_model` reads."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    dims = {"n_mels": config["num_mel_bins"], "n_vocab": config["vocab_size"]}
    for part, stack, side in ("audio", "encoder", "source"), ("text", "decoder", "target"):
        dims[f"n_{part}_ctx"], dims[f"n_{part}_state"] = config[f"max_{side}_positions"], config["d_model"]
        dims[f"n_{part}_head"], dims[f"n_{part}_layer"] = config[f"{stack}_attention_heads"], config[f"{stack}_layers"]
    state = {}
    for key, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    torch.save({"dims": dims, "model_state_dict": state}, file)


def results_in(folder, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", USAGE, *arguments]
    printed = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {name: (result, seconds) for name, result, seconds in map(json.loads, printed.splitlines())}


def main(scratch, checkout, out=None):
    out = out or scratch / "out"
    if not out.exists():
        modules = maxagent.migrate(checkout, out, runs=scratch).modules
        print(f"{sum(module.status == 'verified' for module in modules)} of {len(modules)} modules verify")
    write_checkpoint(scratch / "tiny.pt")
    arguments = scratch / "tiny.pt", checkout / "tests" / "jfk.flac"
    theirs, ours = results_in(checkout, *arguments), results_in(out, *arguments)
    failures = [ours.pop("uses PyTorch")[0]]
    print("the migrated package imports PyTorch:", failures[0])
    for name, (result, seconds) in ours.items():
        expected, their_seconds = theirs[name]
        failures.append(result != expected)
        verdict = f"DIFFERS: {result} for {expected}" if failures[-1] else "the same"
        print(f"{name}: {verdict}, in {seconds:.1f} s (PyTorch {their_seconds:.1f} s)")
    print("text:", ours["greedy"][0][1])
    return any(failures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), *(Path(argument).resolve() for argument in sys.argv[1:])))
