"""Set our winners' estimates beside those of JAXBench's tuned kernels, for a TPU v6e.

    python evals/kernels/against_tuned.py CHECKOUT RUNS

CHECKOUT is AI-Hypercomputer/accelerator-agents, and RUNS is the folder that `drafted_kernels.py` has filled. The tuned
kernels are only estimated here, and `tuned_kernels.py` checks them. Their times include the adapters in
`jaxbench.py`, of which the one for paged attention transposes both caches.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from jaxbench import tuned_kernels

from maxagent.judge import Judge, find_target, open_judge
from maxagent.runs import Candidate, Store

TARGET = "tpu-v6e"


class Estimate(NamedTuple):
    """The time of our fastest candidate for one workload."""

    ms: float
    is_correct: bool
    is_lower_bound: bool


def candidates_for(reference: str, store: Store) -> list[Candidate]:
    """Return the candidates of every search on a reference, but for those that a reviewer has rejected."""
    runs = [run for run in store.search_runs() if run.target == TARGET]
    own_runs = [run for run in runs if run.settings["workload"]["source"] == reference]
    return [candidate for run in own_runs for candidate in store.candidates(run) if candidate.decision != "rejected"]


def our_estimate(candidates: list[Candidate], judge: Judge) -> Estimate | None:
    """Estimate the fastest correct candidate, or else the fastest unverified one, as the tuned kernel is estimated."""
    correct = [candidate for candidate in candidates if candidate.is_correct]
    unverified = [candidate for candidate in candidates if candidate.result["verdict"] == "unverified"]
    eligible = correct or unverified
    timed = [candidate for candidate in eligible if candidate.result["time_ms"]]
    fastest = sorted(timed, key=lambda candidate: candidate.result["time_ms"])[:1]
    untimed = [candidate for candidate in eligible if not candidate.result["time_ms"]]  # Their checks could not end.
    estimates = []
    for candidate in fastest + untimed:
        result = judge.evaluate(candidate.source, skip_correctness=True, with_baseline=False)
        if result.time_ms:
            estimates.append(Estimate(result.time_ms, bool(correct), result.time_is_lower_bound))
    return min(estimates, default=None)


def main(checkout: Path, runs: Path) -> None:
    print("| Workload | Tuned, estimated ms | Ours, estimated ms | Speed against tuned | Ours is |")
    print("|---|---|---|---|---|")
    kernels = list(tuned_kernels(checkout))
    no_slower = []
    with Store(runs, create=False) as store:
        for workload, source in kernels:
            with open_judge(workload, find_target(TARGET), timeout=600) as judge:
                theirs = judge.evaluate(source, skip_correctness=True, with_baseline=False)
                ours = our_estimate(candidates_for(workload.source, store), judge)
            if theirs.time_ms is None:
                print(f"| {workload.name} | none: {theirs.reason} | | | |", flush=True)
            elif ours is None:
                print(f"| {workload.name} | {theirs.time_ms:.2f} | | | missing from {runs} |", flush=True)
            else:
                standing = "correct" if ours.is_correct else "UNVERIFIED"
                standing += ", and its time is only a lower bound" if ours.is_lower_bound else ""
                times = f"{theirs.time_ms:.2f} | {ours.ms:.2f} | {theirs.time_ms / ours.ms:.2f}×"
                print(f"| {workload.name} | {times} | {standing} |", flush=True)
                if ours.ms <= theirs.time_ms and not ours.is_lower_bound:
                    no_slower.append(ours)
    correct = sum(estimate.is_correct for estimate in no_slower)
    print(f"Ours is estimated no slower on {len(no_slower)} of {len(kernels)}, and is correct on {correct} of those")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
