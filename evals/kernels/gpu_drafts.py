"""Draft a kernel for each workload in `own_workloads/`, and print the judge's verdict on it.

    python evals/kernels/gpu_drafts.py TARGET [TARGET ...] [--only NAME ...]

`kernel_share` is the share of the reference's work that the draft does in kernels. The exit status is 1 unless every
workload has a correct draft.
"""

import argparse
import sys
from pathlib import Path

from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload

WORKLOADS = Path(__file__).with_name("own_workloads")


def judge_drafts(file: Path, target_name: str) -> bool:
    """Print a row for each of a workload's drafts, and return whether one of them is correct."""
    target = find_target(target_name)
    verdicts = []
    with open_judge(load_workload(file, target.backend, None), target) as judge:
        drafts = judge.drafts()
        if not drafts.kernels:
            print(f"| {file.stem} | {target.name} | | no draft | | {drafts.reason} |", flush=True)
        for kernel in drafts.kernels:
            result = judge.evaluate(kernel.source, with_baseline=False)
            share = "" if result.kernel_share is None else f"{result.kernel_share:.0%}"
            cells = file.stem, target.name, kernel.summary, result.verdict, share, result.reason
            print(f"| {' | '.join(cells)} |", flush=True)
            verdicts.append(result.verdict)
    return "correct" in verdicts


def main() -> int:
    files = {file.stem: file for file in sorted(WORKLOADS.glob("*.py"))}
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--only", nargs="+", choices=files, default=list(files), metavar="NAME")
    options = parser.parse_args()

    print("| Workload | Target | Draft | Verdict | `kernel_share` | Reason |\n|---|---|---|---|---|---|")
    correct = {target: sum(judge_drafts(files[name], target) for name in options.only) for target in options.targets}
    for target, count in correct.items():
        print(f"{count} of {len(options.only)} have a correct draft on {target}")
    return 0 if min(correct.values()) == len(options.only) else 1


if __name__ == "__main__":
    sys.exit(main())
