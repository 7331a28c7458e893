"""The peak memory of loading a 4 GB Llama from shards, and its outputs across 8 simulated devices.

    python evals/migration/large_checkpoint.py

It needs 5 GB of disk and 10 GB of memory. The weights are random.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import maxagent

MODEL = """from transformers import LlamaConfig, LlamaForCausalLM


def llama(**sizes):
    return LlamaForCausalLM(LlamaConfig(**sizes))
"""
EXAMPLES = """import torch
from model import llama


def examples():
    model = llama(vocab_size=99, hidden_size=48, intermediate_size=56, num_hidden_layers=2, num_attention_heads=4)
    yield model, (torch.randint(99, (2, 7)),), {}
"""
SIZES = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 17}
IN_PYTORCH = f"""import numpy as np, torch
from model import llama
model = llama(**{SIZES}).eval()
model.save_pretrained("checkpoint", max_shard_size="1GB")
with torch.no_grad():
    np.save("expected.npy", model(torch.arange(16).reshape(2, 8)).logits)
"""
IN_JAX = f"""import json, re, sys, time
import jax, numpy as np
from flax import nnx
from model import llama
from nnx_support import load_state_dict

mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
def by_rows(key, shape):
    return jax.NamedSharding(mesh, jax.P("model") if len(shape) == 2 else jax.P())

start = time.monotonic()
model = nnx.eval_shape(lambda: llama(**{SIZES}, rngs=nnx.Rngs(0))).eval()
load_state_dict(model, "../checkpoint", shardings=by_rows if mesh.size > 1 else None)
seconds = time.monotonic() - start
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
logits = np.asarray(nnx.jit(lambda model, tokens: model(tokens).logits)(model, np.arange(16).reshape(2, 8)))
expected = np.load("../expected.npy")
error = float(np.abs(logits - expected).max() / np.abs(expected).max())
spread = len({{shard.index[0].start for shard in model.lm_head.weight[...].addressable_shards}})
print(json.dumps(dict(seconds=seconds, peak=peak, error=error, spread=spread)))
"""


def main(folder: Path) -> None:
    (folder / "model.py").write_text(MODEL)
    (folder / "examples.py").write_text(EXAMPLES)
    paths = {"examples": folder / "examples.py", "runs": folder / "runs"}
    maxagent.migrate(folder / "model.py", folder / "out", include=["transformers"], verify=False, **paths)
    subprocess.run([sys.executable, "-c", IN_PYTORCH], cwd=folder, check=True)
    shards = [file.stat().st_size for file in (folder / "checkpoint").glob("*.safetensors")]
    print(f"The checkpoint is {sum(shards) / 1e9:.2f} GB in {len(shards)} shards")
    for devices in (1, 8):
        settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        found = json.loads(subprocess.check_output([sys.executable, "-c", IN_JAX], cwd=folder / "out", env=settings))
        print(
            f"Over {found['spread']} of {devices} devices: loaded in {found['seconds']:.0f} s, with a peak of "
            f"{found['peak'] / sum(shards):.2f} times its size; logits are off PyTorch's by {found['error']:.1e}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
