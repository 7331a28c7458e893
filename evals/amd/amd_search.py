"""What 30 evaluations gain over the untuned FlyDSL seeds, and what one evaluation costs. Its cores must be quiet.

python evals/amd/amd_search.py RUNS
"""

import statistics
import sys

import psutil

import maxagent
from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload
from maxagent.runs import Store

JOBS = ("matmul", "mi300x"), ("mxfp4-matmul", "mi355x")


def cpu_seconds():
    """Of all the cores that we may use, since the sandbox's processes are not our children for long."""
    cores = psutil.cpu_times(percpu=True)
    return sum(cores[core].user + cores[core].nice + cores[core].system for core in psutil.Process().cpu_affinity())


def costs(name, target, sources):
    chosen = find_target(target)
    with open_judge(load_workload(name, chosen.backend), chosen) as judge:
        for source in sources:
            start = cpu_seconds()
            judge.evaluate(source)
            yield cpu_seconds() - start


def main(runs):
    for name, target in JOBS:
        result = maxagent.evolve(name, target=target, evaluations=30, runs=runs)
        seed, best = result.seed.result, result.best.result
        with Store(runs) as store:
            candidates = store.candidates(store.search_run(result.run))
        seconds = list(costs(name, target, [candidate.source for candidate in candidates]))
        print(
            f"{name} on {target}: {seed['time_ms']:.3g} to {best['time_ms']:.3g} ms estimated "
            f"({seed['time_ms'] / best['time_ms']:.2f}x, {best['roofline_fraction']:.0%} of the roofline); "
            f"{sum(candidate.is_correct for candidate in candidates)} of {len(candidates)} correct; "
            f"{statistics.median(seconds):.1f} CPU-seconds each at the median, and {max(seconds):.1f} at most",
            *best["notes"],
            sep="\n    ",
        )


if __name__ == "__main__":
    main(sys.argv[1])
