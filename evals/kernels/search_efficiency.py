"""How many evaluations the search needs to come within 5% of the best known time, and how many random search needs.

    python evals/kernels/search_efficiency.py RUNS

Every setting of a seed's knobs is first estimated, which the store in RUNS caches. Both searches then read their times
from that table, start from the seed, and never repeat a setting. The surrogate's priors were chosen on the fitted
tables alone.
"""

import itertools
import math
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from maxagent.evolve.breeding import Breeder
from maxagent.evolve.mutations import KNOB_OPERATORS
from maxagent.judge import CheckResult, find_target, open_judge
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.workload import load_workload
from maxagent.runs import Store
from maxagent.sandbox import usable_cpus

TABLES = {  # Each is a workload, a target and a shape.
    "Fitted": [("matmul", "tpu-v6e", None), ("attention", "tpu-v6e", None), ("grouped-matmul", "tpu-v6e", None)],
    "Held out": [("matmul", "tpu-v5e", "4096x4096x16384"), ("swiglu", "tpu-v6e", None), ("fused-moe", "tpu-7x", None)],
}
SEEDS, RANDOM_SEARCHES = range(5), 1000


def tabulate(name: str, target: str, shape: str | None, cache: Path) -> dict[str, CheckResult]:
    """By source, with the seed first."""
    workload = load_workload(name, "tpu", shape)
    knobs = read_knobs(workload.seed_source)
    settings = itertools.product(*([(knob.name, choice) for choice in knob.choices] for knob in knobs))
    sources = list(
        dict.fromkeys([workload.seed_source, *(write_knobs(workload.seed_source, dict(knobs)) for knobs in settings)])
    )
    with (
        open_judge(workload, find_target(target), cache=cache) as judge,
        ThreadPoolExecutor(usable_cpus()) as threads,
    ):
        results = threads.map(lambda source: judge.evaluate(source, skip_correctness=True), sources)
        return {
            source: replace(result, verdict="correct") if result.time_ms else result
            for source, result in zip(sources, results, strict=True)
        }


def by_search(table: dict[str, CheckResult], good: set[str], seed: int) -> int:
    source, lineage = next(iter(table)), {"operator": "seed"}
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        breeder = Breeder(KNOB_OPERATORS, seed, table[source].basis, store.candidate)
        run = store.add_search_run("table", "tpu-v6e", {})
        while source not in good:
            breeder.add(store.add_candidate(run, source, table[source].to_json(), {}, **lineage))
            child = breeder.breed()
            source, lineage = child.mutation.source, {"operator": child.operator, "parent": child.parent.id}
        return store.count(run) + 1


def by_chance(table: dict[str, CheckResult], good: set[str], seed: int) -> int:
    first, *others = table
    order = [first, *random.Random(seed).sample(others, len(others))]
    return next(count for count, source in enumerate(order, 1) if source in good)


def main(cache: Path) -> None:
    for group, tables in TABLES.items():
        our_total = random_total = 0.0
        for name, target, shape in tables:
            table = tabulate(name, target, shape, cache)
            best = min(result.time_ms or math.inf for result in table.values())
            good = {source for source, result in table.items() if (result.time_ms or math.inf) <= 1.05 * best}
            ours = [by_search(table, good, seed) for seed in SEEDS]
            chance = statistics.mean(by_chance(table, good, seed) for seed in range(RANDOM_SEARCHES))
            our_total += statistics.mean(ours)
            random_total += chance
            print(f"{name} on {target}: {len(good)} of {len(table)} are good; ours {ours}, random {chance:.1f}")
        print(f"{group}: the search needs {our_total / random_total:.0%} of the evaluations of random search")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
