"""Judge the TPU seeds of some built-in workloads, or of all, at their default shapes.

python evals/kernels/tpu_seeds.py [TARGET [WORKLOAD ...]]
"""

import sys
import time

import maxagent
from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload

SLICE = "tpu7x:2x2x1"


def main(chip: str = "tpu-v6e", *names: str) -> None:
    for name in names or [listed["name"] for listed in maxagent.workloads()]:
        if not (workload := load_workload(name, "tpu", None)).seed_source:
            print(f"{name}: no seed for a TPU")
            continue
        target, start = find_target(SLICE if "shard_map" in workload.seed_source else chip), time.monotonic()
        with open_judge(workload, target) as judge:
            result = judge.evaluate(workload.seed_source)
        print(f"{workload.name} on {target.name}: {result.verdict} in {time.monotonic() - start:.0f} s", end="; ")
        if result.speedup:
            times = f"{result.time_ms:.3g} ms against XLA's {result.baseline_ms:.3g}, {result.speedup:.2f}x"
            print(f"{times}, {result.roofline_fraction:.0%} of the roofline", *result.notes, sep="; ", flush=True)
        else:
            print(result.reason, *result.notes, sep="; ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
