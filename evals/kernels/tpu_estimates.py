"""Set the judge's TPU estimates beside the timings that JAXBench and the JAX documentation published.

    python evals/kernels/tpu_estimates.py JAXBENCH

`tpu_timings.py` describes JAXBENCH. The estimates are from libtpu's schedules if it is installed, and else from jaxprs.
"""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tpu_timings import Row, jaxbench_rows, print_errors

from maxagent import InputError
from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import Workload


def estimate(row: Row) -> None:
    try:
        with open_judge(Workload(row.name, row.source), find_target(row.chip)) as judge:
            baseline = judge.estimated_baseline()
        row.estimate_ms, notes = baseline.seconds and 1e3 * baseline.seconds, baseline.notes
    except InputError as error:
        notes = [str(error)]
    print(row, *notes, flush=True)


def print_orders(rows: list[Row]) -> None:
    estimated = sorted((row for row in rows if row.estimate_ms), key=lambda row: row.published_ms)
    pairs = [(fast, slow) for fast, slow in itertools.combinations(estimated, 2) if fast.group == slow.group]
    for kind, is_tuning in (("of one kernel's settings", True), ("of a Pallas kernel and XLA", False)):
        for is_fitted in (True, False):
            chosen = [
                (fast, slow)
                for fast, slow in pairs
                if (fast.is_pallas and slow.is_pallas) == is_tuning and (fast.is_fitted or slow.is_fitted) == is_fitted
            ]
            swapped = [f"{fast.name} and {slow.name}" for fast, slow in chosen if fast.estimate_ms >= slow.estimate_ms]
            label = f"{'fitted' if is_fitted else 'held-out'} pairs {kind}"
            print(f"{len(chosen) - len(swapped)} of {len(chosen)} {label} are in the right order", *swapped, sep="\n ")


def main(checkout: str) -> None:
    rows = list(jaxbench_rows(Path(checkout)))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        list(threads.map(estimate, rows))
    print_errors(rows)
    print_orders(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
