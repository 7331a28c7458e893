"""Evolve a kernel for each of JAXBench's workloads, unedited, for a TPU v6e. All times are estimates.

    python evals/kernels/drafted_kernels.py CHECKOUT RUNS [--evaluations N] [--confirm-seconds S]

CHECKOUT is AI-Hypercomputer/accelerator-agents. If the folder RUNS holds a job, that is resumed.
"""

import argparse
import statistics
import sys
from pathlib import Path

import maxagent


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--evaluations", type=int, default=12)
    parser.add_argument("--confirm-seconds", type=float, default=600)
    options = parser.parse_args()
    place = {"runs": options.runs, "on_progress": lambda update: print(update.message, file=sys.stderr, flush=True)}
    if options.runs.exists():
        job = maxagent.resume_all(**place)
    else:
        limits = {"evaluations": options.evaluations, "confirm_seconds": options.confirm_seconds}
        job = maxagent.evolve_all([options.checkout / "JAXBench/benchmark"], target="tpu-v6e", **limits, **place)
    speedups, kernels = [], 0
    for run in job.runs:
        name, result = Path(run.workload).parent.name, (run.best or run.seed).result
        if not run.best or result["kernel_share"] < 0.5:
            print(f"| {name} | {'most of the work stays in XLA' if run.best else result['reason']} | |")
            continue
        kernels += 1
        speedups += filter(None, [result["speedup"]])
        print(f"| {name} | {result['speedup'] or float('nan'):.2f}× | {result['roofline_fraction']:.0%} |")
    print(*job.failures.values(), sep="\n")
    print(f"{kernels} of {len(job.runs) + len(job.failures)} have a correct kernel")
    print(f"The geometric mean of {len(speedups)} speed-ups is {statistics.geometric_mean(speedups):.2f}×, estimated")


if __name__ == "__main__":
    main()
