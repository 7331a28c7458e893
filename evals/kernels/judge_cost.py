"""What a warm evaluation costs on `tpu-v6e`, for seeded draws of the built-in seeds' knobs at their full shapes.

python evals/kernels/judge_cost.py
"""

import random
import statistics
import time

import psutil

from maxagent.judge import CheckResult, Judge, find_target, open_judge
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.workload import load_workload

VARIANTS = 5


def cpu_seconds() -> float:
    """Of this process and all its descendants, living or ended. The judge's children are forked by a server."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    usage = [process.cpu_times() for process in processes]
    return sum(times.user + times.system + times.children_user + times.children_system for times in usage)


def costed(judge: Judge, source: str, **options: bool) -> tuple[CheckResult, float, float]:
    """With its CPU-seconds and its seconds."""
    cpu, start = cpu_seconds(), time.monotonic()
    result = judge.evaluate(source, **options)
    return result, cpu_seconds() - cpu, time.monotonic() - start


def measure(judge: Judge) -> None:
    seed, generator = judge.workload.seed_source, random.Random(0)
    judge.evaluate(seed)
    estimating, first, checking = [], [], []
    result, _, seconds = costed(judge, write_knobs(seed, {knob.name: 8192 for knob in read_knobs(seed)}))
    refusing = [seconds] if "blocks and scratch alone" in result.reason else []
    while len(checking) < VARIANTS:
        knobs = {knob.name: generator.choice(knob.choices) for knob in read_knobs(seed)}
        result, cpu, seconds = costed(judge, write_knobs(seed, knobs), skip_correctness=True)
        if "blocks and scratch alone" in result.reason:
            refusing.append(seconds)
        elif result.time_ms:
            estimating.append(cpu)
            # The first variant that is checked at a reduced shape also pays for the reference's answers there.
            first.append(costed(judge, write_knobs(seed, knobs))[1])
            result, cpu, _ = costed(judge, write_knobs(seed, knobs))
            checking.append(cpu)
            print(knobs, result.verdict, f"{estimating[-1]:.1f} and {cpu:.1f} CPU-seconds")
    for label, costs in (("without interpretation", estimating), ("with it", checking), ("the first time", first)):
        print(f"{judge.workload.name}, {label}: median {statistics.median(costs):.1f} CPU-s, at most {max(costs):.1f}")
    if refusing:
        print(f"{len(refusing)} plain overflows, each refused within {max(refusing):.2f} s")


if __name__ == "__main__":
    for name in ("matmul", "attention"):
        with open_judge(load_workload(name, "tpu", None), find_target("tpu-v6e")) as opened:
            measure(opened)
