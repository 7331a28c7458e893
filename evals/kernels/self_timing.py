"""Time each built-in `cpu` seed against itself, 20 times in all. The speed-up should be 1.

python evals/kernels/self_timing.py
"""

import dataclasses

from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import load_workload

TRIES = 10


def main() -> None:
    errors, covered = [], 0
    for name in ("attention", "matmul"):
        built_in = load_workload(name, "cpu", None)
        # The seed's `workload` replaces the reference's.
        workload = dataclasses.replace(built_in, source=f"{built_in.source}\n{built_in.seed_source}")
        with open_judge(workload, find_target("cpu")) as judge:
            for _ in range(TRIES):
                result = judge.evaluate(built_in.seed_source, skip_correctness=True)
                low, high = result.speedup_interval
                errors.append(abs(result.speedup - 1))
                covered += low <= 1 <= high
                print(f"{name}: {result.time_ms:.2f} ms, speed-up {result.speedup:.3f} ({low:.3f} to {high:.3f})")
    close = sum(error <= 0.05 for error in errors)
    print(f"{close} of {len(errors)} within 5%, at worst {max(errors):.1%}; {covered} intervals hold 1")


if __name__ == "__main__":
    main()
