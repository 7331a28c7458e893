"""Time `generate` of nanoGPT and llama2.c, in PyTorch and migrated, at about 100 million parameters.

    python evals/migration/decoding_speed.py NANOGPT LLAMA2C [--rounds 1] [--tokens 200]

Each `model.py` is migrated with no options. The two sides take turns, each run in a new process, so the migrated side
pays for all of its compilation every time. The exit status is 1 if it is slower, or if it gives other tokens.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# For each checkout, the model's class, its configuration's class, and the sizes of GPT-2 and of stories110M.
MODELS = {
    "nanoGPT": ("GPT", "GPTConfig", {}),
    "llama2.c": ("Transformer", "ModelArgs", {"dim": 768, "n_layers": 12, "n_heads": 12, "max_seq_len": 1024}),
}
PROMPT = [[1, 450, 4996, 17354]]


def build(name: str) -> Any:
    module = importlib.import_module("model")
    cls, config, sizes = MODELS[name]
    return getattr(module, cls)(getattr(module, config)(**sizes)).eval()


def timed(generate: Callable[[], Any]) -> dict[str, Any]:
    wall, cpu = time.perf_counter(), time.process_time()
    tokens = generate().tolist()[0]
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "tokens": tokens}


def run_torch(name: str, weights: Path, count: int) -> dict[str, Any]:
    import torch

    torch.manual_seed(0)
    model = build(name)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 2 and len(parameter) < 10_000 and "wpe" not in key:
            parameter.data *= 3  # As initialised, it would repeat one token, whatever came before it.
    if not weights.exists():
        np.savez(weights, **{key: value.numpy() for key, value in model.state_dict().items()})
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return timed(lambda: model.generate(torch.tensor(PROMPT), count, top_k=1)) | {"parameters": parameters}


def run_jax(name: str, weights: Path, count: int) -> dict[str, Any]:
    import jax

    model = build(name)
    model.load_state_dict(dict(np.load(weights)))
    prompt = jax.numpy.array(PROMPT)
    jax.block_until_ready(jax.tree.leaves(model))
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, duration, **_: events.append(event))
    result = timed(lambda: model.generate(prompt, count, top_k=1))
    return result | {"compilations": sum(event.endswith("backend_compile_duration") for event in events)}


def in_new_process(side: str, folder: Path, name: str, weights: Path, count: int) -> dict[str, Any]:
    report = weights.with_suffix(".json")
    command = [sys.executable, "-B", __file__, "--side", side, str(folder), name, str(weights), str(count), str(report)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
    return json.loads(report.read_text())


def compare(name: str, checkout: Path, rounds: int, count: int) -> bool:
    import maxagent

    with tempfile.TemporaryDirectory() as scratch:
        out, weights = Path(scratch, "out"), Path(scratch, "weights.npz")
        maxagent.migrate(checkout / "model.py", out, runs=Path(scratch, "runs"))
        runs: dict[str, list[dict[str, Any]]] = {"torch": [], "jax": []}
        for _ in range(rounds):
            for side, folder in (("torch", checkout), ("jax", out)):
                runs[side].append(run := in_new_process(side, folder, name, weights, count))
                compiled = f", {run['compilations']} compilations" if side == "jax" else ""
                load = os.getloadavg()[0]
                print(
                    f"{name} {side}: {run['wall']:.1f} s, {run['cpu']:.1f} CPU-s{compiled}, load {load:.1f}", flush=True
                )
    expected = runs["torch"][0]
    is_same = all(run["tokens"] == expected["tokens"] for run in runs["jax"])
    original, migrated = (statistics.median(run["wall"] for run in runs[side]) for side in ("torch", "jax"))
    print(
        f"{name}, {expected['parameters'] / 1e6:.0f}M parameters: migrated takes {migrated / original:.2f}× PyTorch's "
        f"time, for {'the same' if is_same else 'OTHER'} {count} tokens ({len(set(expected['tokens']))} distinct)"
    )
    return is_same and migrated <= original


def main() -> int:
    if sys.argv[1:2] == ["--side"]:
        side, folder, name, weights, count, report = sys.argv[2:]
        sys.path.insert(0, folder)
        run = run_torch if side == "torch" else run_jax
        Path(report).write_text(json.dumps(run(name, Path(weights), int(count))))
        return 0
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in MODELS:
        parser.add_argument(name, type=Path, help=f"a checkout of karpathy/{name}")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=200)
    options = vars(parser.parse_args())
    passed = [compare(name, options[name].resolve(), options["rounds"], options["tokens"]) for name in MODELS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
