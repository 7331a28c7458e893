"""Time the `--grad` drafts of common parts of a training step, as they are written, with no search.

    python evals/kernels/gradient_drafts.py TARGET [--check] [--only NAME ...]

TARGET is `cpu` or a TPU. Outputs are checked only with `--check`, and then those of the best draft alone.
"""

import argparse
from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload

LEAST_KERNEL_SHARE = 0.5
OWN = Path(__file__).with_name("own_workloads")
# For each part, its workload, and its shapes for a TPU and for a CPU. None is the workload's own.
PARTS = {
    "attention": ("attention", None, None),
    "epilogue": (OWN / "layer_scale_residual.py", "pixels=16384,hidden=4096,channels=1024", None),
    "swiglu": ("swiglu", None, None),
    "rmsnorm": ("rmsnorm", None, None),
    "layernorm": (OWN / "add_layer_norm.py", "tokens=16384,width=4096", None),
    "cross-entropy": ("token-logprobs", "tokens=8192,hidden=4096,vocabulary=32768", None),
    "grouped": ("grouped-matmul", None, None),
}


def survey(part: str, target_name: str, *, checks: bool) -> str:
    """The fastest draft that does most of its work in kernels, and any other that is faster still."""
    target = find_target(target_name)
    workload, tpu_shape, cpu_shape = PARTS[part]
    loaded = load_workload(workload, target.backend, cpu_shape if target_name == "cpu" else tpu_shape, grad=True)
    with open_judge(loaded, target, timeout=600) as judge:
        drafts = judge.drafts()
        results = [(draft, judge.evaluate(draft.source, skip_correctness=True)) for draft in drafts.kernels]
        ranked = sorted((pair for pair in results if pair[1].speedup), key=lambda pair: -pair[1].speedup)
        counted = [pair for pair in ranked if pair[1].kernel_share >= LEAST_KERNEL_SHARE]
        if not ranked:
            return results[0][1].reason if results else f"no draft: {drafts.reason}"
        shown = [*counted[:1], *(pair for pair in ranked[:1] if pair not in counted)]
        words = [
            f"{result.speedup:.2f}× {result.evidence}, share {result.kernel_share:.2f}: {draft.summary}"
            for draft, result in shown
        ]
        if checks:
            result = judge.evaluate(shown[0][0].source, with_baseline=False)
            words.append(f"{result.verdict}: {result.reason}")
    return "; ".join(words)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("target")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=list(PARTS), metavar="NAME")
    options = parser.parse_args()
    for part in options.only:
        try:
            print(f"| {part} | {survey(part, options.target, checks=options.check)} |", flush=True)
        except InputError as error:
            print(f"| {part} | {error} |", flush=True)


if __name__ == "__main__":
    main()
