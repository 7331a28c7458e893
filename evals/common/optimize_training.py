"""A model's training step at a context of 2,048, from PyTorch to a patch, and then 20 steps with and without it.

python evals/common/optimize_training.py NANOGPT|llama [--target cpu] [--size small] [--evaluations 2]

NANOGPT is a checkout of karpathy/nanoGPT. Only the first hot spot is searched, and the steps are run only for `cpu`.

| Size | nanoGPT | transformers' Llama |
| small | Its own configuration for Shakespeare's characters | The same width and depth, over bytes |
| wide | GPT-2's width and vocabulary, with 4 layers of 12 | SmolLM2-135M's, with 8 layers of 30 |
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import maxagent

STEPS, LENGTH = 20, 2048
# In these, all but `loss` are PyTorch code that is also JAX code once the model is migrated.
GPT = {
    "imports": "from model import GPT, GPTConfig",
    "example": "GPT(GPTConfig(block_size=16, vocab_size=64, n_layer=2, n_head=2, n_embd=16))",
    "small": f"GPT(GPTConfig(block_size={LENGTH}, vocab_size=65, n_layer=6, n_head=6, n_embd=384))",
    "wide": f"GPT(GPTConfig(block_size={LENGTH}, n_layer=4))",
    "inputs": "(tokens, labels), {}",
    "loss": "[1]",
}
LLAMA = {
    "imports": "from model import llama",
    "example": "llama(64, 32, 48, 1, 4, 2)",
    "small": "llama(256, 384, 1024, 6, 6, 2)",
    "wide": "llama(49152, 576, 1536, 8, 9, 3)",
    "inputs": '(tokens,), {"labels": tokens, "attention_mask": tokens >= 0}',
    "loss": ".loss",
}
LLAMA_MODEL = """from transformers import LlamaConfig, LlamaForCausalLM


def llama(vocabulary, width, hidden, layers, heads, key_heads):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=key_heads, use_cache=False)
    return LlamaForCausalLM(config)
"""
EXAMPLES = """import torch
{imports}


def examples():
    tokens, labels = torch.randint(0, 64, (1, {length})), torch.randint(0, 64, (1, {length}))
    yield {build}, {inputs}
"""
# An ordinary training loop, which knows nothing of the patch. It learns a sequence in which each token gives the next.
TRAINING = """import json, time
import numpy as np, optax
from flax import nnx
{imports}

model = {build}
model.train()
optimiser = nnx.Optimizer(model, optax.adamw(3e-4), wrt=nnx.Param)


@nnx.jit
def step(model, optimiser, tokens, labels):
    args, kwargs = {inputs}
    loss, gradients = nnx.value_and_grad(lambda model: model(*args, **kwargs){loss})(model)
    optimiser.update(model, gradients)
    return loss


losses, seconds = [], []
for start in np.random.default_rng(0).integers(0, 64, {steps}):
    text = (start + 7 * np.arange({length} + 1, dtype=np.int32)[None]) % 64
    began = time.perf_counter()
    losses.append(float(step(model, optimiser, text[:, :-1], text[:, 1:])))
    seconds.append(time.perf_counter() - began)
print(json.dumps([losses, seconds[1:]]))
"""


def main(name: str, target: str, size: str, evaluations: int) -> None:
    model = LLAMA if name == "llama" else GPT
    model = model | {"real": model[size]}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        out = migrated(name, model, folder)
        (folder / "real.py").write_text(EXAMPLES.format(**model, build=model["real"], length=LENGTH))
        options = {"examples": folder / "real.py", "out": folder / "model.patch", "runs": folder / "runs"}
        result = maxagent.optimize(
            out, target=target, train=True, apply=True, evaluations=evaluations, top=1, **options
        )
        print(f"A step takes {result.profile.time_ms:.4g} ms, {result.evidence}, {result.basis}")
        for spot in result.profile.hot_spots:
            print(f"{spot.name}: {spot.share:.0%} of the time, at {spot.file}:{spot.line}")
        for attempt in result.attempts:
            print(f"{attempt.hot_spot}: {attempt.reason}; {attempt.sizes or 'left out'}")
        print(f"{result.speedup:.2f}x as fast; {'; '.join(result.checks)}" if result.patch else "No patch.", flush=True)
        if result.patch and target == "cpu":
            compare_training(out, model)


def migrated(name: str, model: dict[str, str], folder: Path) -> Path:
    (source := folder / "model").mkdir()
    if name == "llama":
        (source / "model.py").write_text(LLAMA_MODEL)
    else:
        shutil.copy(Path(name, "model.py"), source)
    (folder / "small.py").write_text(EXAMPLES.format(**model, build=model["example"], length=16))
    include = ["transformers"] if name == "llama" else []
    return maxagent.migrate(source, examples=folder / "small.py", include=include, runs=folder / "runs").out


def compare_training(out: Path, model: dict[str, str]) -> None:
    build = model["real"].removesuffix(")") + ", rngs=nnx.Rngs(0))"

    def train(with_kernels: bool) -> tuple[list[float], float]:
        command = [sys.executable, "-c", TRAINING.format(**model, build=build, steps=STEPS, length=LENGTH)]
        environment = os.environ | {"FAST_KERNELS": str(int(with_kernels))}
        losses, seconds = json.loads(subprocess.check_output(command, cwd=out, env=environment).splitlines()[-1])
        return losses, statistics.median(seconds)

    (plain_losses, plain_seconds), (losses, seconds) = train(False), train(True)
    difference = max(abs(loss - plain) / plain for loss, plain in zip(losses, plain_losses, strict=True))
    print(f"Over {STEPS} steps the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}, and moves by {difference:.0e}")
    print(f"The median step takes {seconds:.2f} s against {plain_seconds:.2f} s: {plain_seconds / seconds:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--size", choices=["small", "wide"], default="small")
    parser.add_argument("--evaluations", type=int, default=2)
    main(**vars(parser.parse_args()))
