"""Evolve and export causal and sliding-window attention with `--grad` on `cpu`, and time forward plus backward.

    python evals/kernels/attention_gradients.py FOLDER [--length 2048] [--heads 8] [--evaluations 1]

FOLDER gets the runs and the exports. An export that is there already is only timed. The exit status is
1 unless each is at least twice as fast as its reference, under `jax.jit(jax.value_and_grad(...))`.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

LEAST_SPEEDUP = 2
LEAST_KERNEL_SHARE = 0.5
ROUNDS = 7
WORKLOADS = {
    "causal": "attention",
    "sliding-window": Path(__file__).with_name("gradient_workloads") / "sliding_window.py",
}


def maxagent(*arguments: object) -> Any:
    command = [sys.executable, "-m", "maxagent", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def export_winner(workload: str | Path, out: Path, options: argparse.Namespace) -> None:
    runs, shape = options.folder / "runs", f"heads={options.heads},seq={options.length},head_dim=64"
    limits = "--evaluations", options.evaluations, "--timeout", 600
    search = maxagent(
        "evolve", workload, "--grad", "--target", "cpu", "--shape", shape, *limits, "--no-llm", "--runs", runs
    )
    exported = maxagent("export", search["run"], "--out", out, "--runs", runs)
    if exported["candidate"]["kernel_share"] < LEAST_KERNEL_SHARE:
        sys.exit(f"most of the work of {out} stays in XLA")


def imported(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"{file.parent.name}_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def measure(export: Path) -> tuple[float, float, float]:
    """The median milliseconds of the reference and of the kernel, in turns, and the largest relative error."""
    reference, kernel = imported(export / "reference.py"), imported(export / "kernel.py")
    inputs = reference.create_inputs(np.float32)
    steps = [
        jax.jit(jax.value_and_grad(lambda *arrays, module=module: (module.workload(*arrays) ** 2).sum(), (0, 1, 2)))
        for module in (reference, kernel)
    ]
    expected, found = (jax.tree.leaves(step(*inputs)) for step in steps)
    error = max(float(abs(got - wanted).max() / abs(wanted).max()) for got, wanted in zip(found, expected, strict=True))
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for step, own_times in zip(steps, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(step(*inputs))
            own_times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[0]), statistics.median(times[1]), error


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--evaluations", type=int, default=1)
    options = parser.parse_args()

    exports = {name: options.folder / f"{name}-{options.heads}x{options.length}" for name in WORKLOADS}
    for name, export in exports.items():
        if not export.exists():
            export_winner(WORKLOADS[name], export, options)
    print("| Attention | XLA | Export | Speed-up, measured | Largest error |\n|---|---|---|---|---|")
    passes = []
    for name, export in exports.items():
        xla_ms, kernel_ms, error = measure(export)
        print(
            f"| {name} | {xla_ms:.0f} ms | {kernel_ms:.0f} ms | {xla_ms / kernel_ms:.2f}× | {error:.1g} |", flush=True
        )
        passes.append(xla_ms >= LEAST_SPEEDUP * kernel_ms and error < 1e-4)
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
