"""Draft TPU kernels for each workload in `scan_workloads/`, and judge the one with the best estimate.

    python evals/kernels/scan_drafts.py [FILE ...] [--target tpu-v6e] [--skip-correctness]

All times are estimates. The exit status is 1 if a draft that was checked is not correct.
"""

import argparse
import sys
from pathlib import Path

from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload

WORKLOADS = Path(__file__).with_name("scan_workloads")


def judge_best_draft(file: Path, target_name: str, skip_correctness: bool) -> bool:
    """Print a row for a workload, and return whether it has a draft that nothing is known to be wrong with."""
    with open_judge(load_workload(file, "tpu", None), find_target(target_name)) as judge:
        drafts = judge.drafts()
        if not drafts.kernels:
            print(f"| {file.stem} | | no draft | | | | {drafts.reason} |", flush=True)
            return False
        estimates = [(kernel, judge.evaluate(kernel.source, skip_correctness=True)) for kernel in drafts.kernels]
        kernel, result = min(estimates, key=lambda pair: pair[1].time_ms or float("inf"))
        if not skip_correctness:
            result = judge.evaluate(kernel.source)
    figures = ["", "", ""]
    if result.time_ms:
        figures = [f"{result.time_ms:.3g}", f"{result.speedup:.1f}×", f"{result.roofline_fraction:.0%}"]
    print(f"| {' | '.join([file.stem, kernel.summary, result.verdict, *figures, result.reason])} |", flush=True)
    return result.verdict == ("unverified" if skip_correctness else "correct")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path, default=sorted(WORKLOADS.glob("*.py")))
    parser.add_argument("--target", default="tpu-v6e")
    parser.add_argument("--skip-correctness", action="store_true")
    options = parser.parse_args()

    print("| Workload | Draft | Verdict | ms | Speed-up | Of the roofline | Reason |\n|---|---|---|---|---|---|---|")
    passed = [judge_best_draft(file, options.target, options.skip_correctness) for file in options.files]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
