"""nanoGPT with GPT-2's real weights: the same greedy tokens as PyTorch, and the speed of a plain Flax twin.

    python evals/migration/gpt2.py NANOGPT GPT2.safetensors

The second argument is `model.safetensors` of openai-community/gpt2 on huggingface.co.
"""

import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import jax.numpy as jnp
import torch
from flax import nnx
from safetensors.torch import load_file

import maxagent

PROMPT = [[15496, 11, 314, 1101, 257, 3303, 2746, 11]]  # "Hello, I'm a language model,"
WIDTH, HEADS, DEPTH, VOCABULARY = 768, 12, 12, 50257


class TwinBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.qkv, self.mix = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(self.qkv(self.norms[0](x)), 3, -1))
        x += self.mix(jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x)), approximate=False))


class Twin(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens, self.places = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(1024, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(TwinBlock(rngs) for _ in range(DEPTH)), nnx.LayerNorm(WIDTH, rngs=rngs))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.tokens.attend(self.blocks(self.tokens(tokens) + self.places(jnp.arange(tokens.shape[1])))[:, -1:])


def gpt_from(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"model_in_{file.parent.name}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.GPT(module.GPTConfig(vocab_size=VOCABULARY)).eval()


def main(checkout: Path, checkpoint: Path, scratch: Path) -> None:
    sys.dont_write_bytecode = True
    out = maxagent.migrate(checkout / "model.py", scratch / "out", runs=scratch).out
    sys.path.insert(0, str(out))
    original, migrated = gpt_from(checkout / "model.py"), gpt_from(out / "model.py")
    state = {
        f"transformer.{key}": tensor.T if tensor.ndim == 2 and key.startswith("h.") else tensor
        for key, tensor in load_file(checkpoint).items()
        if not key.endswith(".attn.bias")
    }
    original.load_state_dict(state | {"lm_head.weight": state["transformer.wte.weight"]})
    migrated.load_state_dict({key: tensor.numpy() for key, tensor in state.items()})
    expected = original.generate(torch.tensor(PROMPT), 32, top_k=1).tolist()
    print("the same 32 greedy tokens:", migrated.generate(jnp.array(PROMPT), 32, top_k=1).tolist() == expected)

    call, tokens = nnx.jit(lambda model, tokens: model(tokens)), jnp.arange(256)[None]
    times: dict[Any, list[float]] = {migrated: [], Twin(nnx.Rngs(0)): []}
    for _ in range(16):
        for model, taken in times.items():
            start = time.perf_counter()
            jax.block_until_ready(call(model, tokens))
            taken.append(time.perf_counter() - start)
    ours, twins = (statistics.median(taken[1:]) for taken in times.values())
    print(f"256 tokens under jit: {1e3 * ours:.0f} ms, the twin {1e3 * twins:.0f} ms ({ours / twins:.2f}×)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
