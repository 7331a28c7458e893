"""Evolve four built-in workloads on `cpu`, and time each winner in turns with XLA and PyTorch, on the same cores.

    python evals/kernels/against_pytorch.py RUNS [--evaluations N] [--only NAME ...]

A search that the folder RUNS already holds is not repeated, so `taskset` can time the same winners on fewer cores.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

import maxagent
from maxagent.judge.worker.jaxpr import rewrites
from maxagent.kernels.knobs import read_knobs
from maxagent.kernels.workload import load_workload

ROUNDS = 61
PAUSE_SECONDS = 0.02  # A library's threads spin for a while after a call, and would slow the next library's.
IN_PYTORCH: dict[str, Callable[..., torch.Tensor]] = {
    "attention": lambda *heads: functional.scaled_dot_product_attention(*(x[None] for x in heads), is_causal=True)[0],
    "rmsnorm": lambda tokens, scale: functional.rms_norm(tokens, scale.shape, scale, 1e-5),
    "swiglu": lambda tokens, gate, up, down: (functional.silu(tokens @ gate) * (tokens @ up)) @ down,
    "token-logprobs": lambda x, weights, labels: (
        -functional.cross_entropy(x @ weights, labels.long(), reduction="none")
    ),
}


def winner(name: str, runs: Path, evaluations: int) -> str:
    if runs.exists():
        return maxagent.resume_all(runs=runs).runs[0].best.source
    return maxagent.evolve(name, target="cpu", evaluations=evaluations, runs=runs).best.source


def loaded(source: str) -> dict[str, Any]:
    exec(source, names := {})
    return names


def contestants(name: str, kernel_source: str) -> dict[str, Callable[[], Any]]:
    workload = load_workload(name, "cpu")
    reference = loaded(workload.source)
    reference["CONFIG"].update(workload.shape)
    inputs = reference["create_inputs"](np.float32)
    tensors = [torch.tensor(np.asarray(array)) for array in inputs]
    traced = jax.make_jaxpr(loaded(kernel_source)["workload"])(*inputs)
    ours = jax.jit(rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True)))
    xla = jax.jit(reference["workload"])
    return {
        "ours": lambda: ours(*inputs)[0].block_until_ready(),
        "XLA": lambda: xla(*inputs).block_until_ready(),
        "PyTorch": lambda: IN_PYTORCH[name](*tensors),
    }


def times_in_turns(functions: dict[str, Callable[[], Any]]) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    times = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name in generator.permutation(list(functions)):
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            functions[name]()
            times[name].append(time.perf_counter() - start)
    return {name: np.array(seconds) for name, seconds in times.items()}


def speedup(theirs: np.ndarray, ours: np.ndarray) -> str:
    """The median over the rounds, with its 95% confidence interval by the bootstrap."""
    ratios = theirs / ours
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    return "{:.2f}× ({:.2f} to {:.2f})".format(np.median(ratios), *np.percentile(medians, [2.5, 97.5]))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", type=Path)
    parser.add_argument("--evaluations", type=int, default=6)
    parser.add_argument("--only", nargs="+", default=list(IN_PYTORCH), choices=list(IN_PYTORCH), metavar="NAME")
    options = parser.parse_args()
    winners = {name: winner(name, options.runs / name, options.evaluations) for name in options.only}
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(f"Measured with {torch.get_num_threads()} threads")
    print("| Workload | Knobs | Ours, ms | XLA, ms | PyTorch, ms | Against XLA | Against PyTorch |")
    for name, source in winners.items():
        functions = contestants(name, source)
        ours, *others = (np.asarray(function()) for function in functions.values())
        for other in others:
            np.testing.assert_allclose(ours, other, rtol=1e-3, atol=1e-4)
        times = times_in_turns(functions)
        cells = [name, str({knob.name: knob.value for knob in read_knobs(source)})]
        cells += [f"{1e3 * statistics.median(seconds):.3g}" for seconds in times.values()]
        cells += [speedup(times[rival], times["ours"]) for rival in ("XLA", "PyTorch")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
