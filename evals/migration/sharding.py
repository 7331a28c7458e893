"""Shard full-size models by the table from a tiny example, and hold `maxagent plan` to XLA's own account.

    python evals/migration/sharding.py

Nothing of full size is made or run: a step of Adam is only compiled, for 8 simulated CPU devices.
"""

import importlib
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import maxagent

MODELS = """from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM
def build(model_type, **sizes):
    if model_type == "llama":
        return LlamaForCausalLM(LlamaConfig(**sizes))
    return MixtralForCausalLM(MixtralConfig(**sizes))
"""
EXAMPLES = """import torch
from models import *
def examples():
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
    tokens = torch.randint(1, 64, (2, 7))
    for model_type in "llama", "mixtral":
        yield build(model_type, **sizes, num_key_value_heads=2), (tokens,), dict(labels=tokens)
"""
FIELDS = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SMOL = dict(zip(FIELDS.split(), ("llama", 49152, 576, 1536, 30, 9, 3), strict=True), tie_word_embeddings=True)
LLAMA = dict(zip(FIELDS.split(), ("llama", 128256, 4096, 14336, 4, 32, 8), strict=True))
MIXTRAL = dict(zip(FIELDS.split(), ("mixtral", 32000, 4096, 14336, 2, 32, 8), strict=True))
CASES = [
    ("SmolLM2-135M", SMOL, {"fsdp": 2, "tensor": 4}),
    ("Llama 3 8B, 4 layers", LLAMA, {"fsdp": 8}),
    ("Llama 3 8B, 4 layers", LLAMA, {"fsdp": 2, "tensor": 4}),
    ("Mixtral 8x7B, 2 layers", MIXTRAL, {"fsdp": 2, "expert": 4}),
]
BATCH, SEQUENCE = 8, 1024


def compiled_step(config: dict[str, Any], sizes: dict[str, int]) -> Any:
    """XLA's analysis of the memory of one step, with the migration's folder on the path."""
    models, support = importlib.import_module("models"), importlib.import_module("nnx_support")
    mesh = support.make_mesh(**sizes)
    model = nnx.eval_shape(lambda: models.build(**config, rngs=nnx.Rngs(0)))
    graph, parameters, rest = nnx.split(support.shard(model, mesh), nnx.Param, ...)
    parameters, adam = nnx.as_pure(parameters), optax.scale_by_adam()

    def step(parameters: Any, moments: Any, rest: Any, tokens: jax.Array) -> Any:
        grads = jax.grad(lambda own: nnx.merge(graph, own, rest, copy=True)(tokens, labels=tokens).loss)(parameters)
        updates, moments = adam.update(grads, moments)
        return optax.apply_updates(parameters, updates), moments

    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P()))
    state = parameters, optax.ScaleByAdamState(count, parameters, parameters)
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=jax.tree.map(lambda leaf: leaf.sharding, state))
    tokens = support.shard_batch(jnp.zeros((BATCH, SEQUENCE), jnp.int32), mesh)
    return jitted.lower(*state, rest, tokens).compile().memory_analysis()


def main(folder: Path) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    (folder / "models.py").write_text(MODELS)
    (folder / "examples.py").write_text(EXAMPLES)
    out = folder / "out"
    maxagent.migrate(folder / "models.py", out, examples=folder / "examples.py", include=["transformers"], runs=folder)
    sys.path.insert(0, str(out))
    for name, config, sizes in CASES:
        (folder / "config.json").write_text(json.dumps(config))
        plan = maxagent.plan(out, "tpu-v6e-8", sizes, model=folder / "config.json", batch=BATCH, sequence=SEQUENCE)
        share = plan.memory["full"].parameters * math.prod(sizes.values()) / (4 * plan.parameter_count)
        analysis = compiled_step(config, sizes)
        compiled = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
        print(
            f"{name} on {sizes}: {share:.3f} times its share; "
            f"planned {plan.memory['full'].total / 2**30:.2f} GiB, compiled {compiled / 2**30:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
