"""Evolve a kernel for each of JAXBench's workloads, unedited, for a TPU v6e. All times are estimates.

    python evals/kernels/drafted_kernels.py CHECKOUT RUNS [--evaluations N] [--confirm-seconds S] [--only NAME ...]
    python evals/kernels/drafted_kernels.py CHECKOUT --survey [--only NAME ...]

CHECKOUT is AI-Hypercomputer/accelerator-agents. A search that has ended in the folder RUNS is not repeated. `--survey`
only estimates the drafts, with no search and no check of their outputs. A NAME, such as `21k`, starts a workload's.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import maxagent
from maxagent.errors import InputError
from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload
from maxagent.progress import Update
from maxagent.runs import SearchRun, Store

TARGET = "tpu-v6e"
LEAST_KERNEL_SHARE = 0.5
TIMEOUT = 600  # Some of these workloads are large even at their smallest reduced shapes.


@dataclass(frozen=True)
class Row:
    """What a workload came to. Without a kernel that counts, it has no `speedup`, and `remark` says why."""

    name: str
    remark: str
    has_kernel: bool = False
    speedup: float | None = None


def latest_runs(runs: Path) -> dict[str, SearchRun]:
    """The last search for each workload, by the name of its folder."""
    with Store(runs) as store:
        return {Path(run.subject).parent.name: run for run in reversed(store.search_runs())}


def searched(files: list[Path], runs: Path, **limits: float) -> Iterator[Row]:
    def show(update: Update) -> None:
        print(time.strftime("%X"), update.message, file=sys.stderr, flush=True)

    ended = {name for name, run in latest_runs(runs).items() if run.result}
    failures = {}
    if missing := [file for file in files if file.parent.name not in ended]:
        failures = maxagent.evolve_all(missing, target=TARGET, runs=runs, on_progress=show, **limits).failures
    latest = latest_runs(runs)
    with Store(runs) as store:
        for file in files:
            name = file.parent.name
            if str(file) in failures:
                yield Row(name, failures[str(file)])
            elif not (best := store.best_candidate(latest[name])):
                yield Row(name, next(store.each_candidate(latest[name])).result["reason"])
            elif best.result["kernel_share"] < LEAST_KERNEL_SHARE:
                yield Row(name, "most of the work stays in XLA")
            else:
                remark = f"{best.result['time_ms']:.3g} ms, {best.result['roofline_fraction']:.0%} of the roofline"
                yield Row(name, remark, has_kernel=True, speedup=best.result["speedup"])


def surveyed(file: Path) -> Row:
    """Estimate each draft of a workload, and report the fastest that does most of its work in kernels."""
    name = file.parent.name
    try:
        with open_judge(load_workload(file, "tpu", None), find_target(TARGET)) as judge:
            drafts = judge.drafts()
            results = [(draft.summary, judge.evaluate(draft.source, skip_correctness=True)) for draft in drafts.kernels]
    except InputError as error:
        return Row(name, str(error))
    if not results:
        return Row(name, f"no draft: {drafts.reason}")
    timed = [(summary, result) for summary, result in results if result.time_ms]
    if not timed:
        return Row(name, results[0][1].reason)
    counted = [(summary, result) for summary, result in timed if result.kernel_share >= LEAST_KERNEL_SHARE]
    if not counted:
        return Row(name, "most of the work stays in XLA")
    summary, best = min(counted, key=lambda pair: pair[1].time_ms)
    remark = f"{best.time_ms:.3g} ms, {best.roofline_fraction:.0%} of the roofline: {summary}"
    return Row(name, remark, has_kernel=True, speedup=best.speedup)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("runs", type=Path, nargs="?")
    mode.add_argument("--survey", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME")
    parser.add_argument("--evaluations", type=int, default=24)
    parser.add_argument("--confirm-seconds", type=float, default=0)
    options = parser.parse_args()
    every_file = sorted(options.checkout.glob("JAXBench/benchmark/*/baseline.py"))
    files = [file for file in every_file if file.parent.name.startswith(tuple(options.only))]
    if not files:
        parser.error(f"{options.checkout} holds no such workload")

    if options.survey:
        print("A survey: drafts as they are written, with no search and NO CHECK OF CORRECTNESS")
        coming = map(surveyed, files)
    else:
        limits = {"evaluations": options.evaluations, "confirm_seconds": options.confirm_seconds, "timeout": TIMEOUT}
        coming = searched(files, options.runs, **limits)
    rows = []
    for row in coming:
        rows.append(row)
        print(f"| {row.name} | {f'{row.speedup:.2f}×' if row.speedup else ''} | {row.remark} |", flush=True)

    kernels = sum(row.has_kernel for row in rows)
    mean = statistics.geometric_mean(row.speedup or 1 for row in rows)
    print(f"{kernels} of {len(rows)} have {'an unchecked draft' if options.survey else 'a correct kernel'}")
    print(
        f"The geometric mean of the speed-ups over all {len(rows)}, counting the rest as 1, is {mean:.2f}×, estimated"
    )


if __name__ == "__main__":
    main()
