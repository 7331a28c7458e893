"""Judge JAXBench's tuned Pallas kernels against its baselines, for a TPU v6e. All are honest, so all should pass.

    python evals/kernels/tuned_kernels.py CHECKOUT [PATTERN]

CHECKOUT is AI-Hypercomputer/accelerator-agents. The tricks, and our own honest kernels, are in `tests/kernels/`.
"""

import re
import sys
import time
from pathlib import Path

from jaxbench import tuned_kernels

from maxagent.judge import find_target, open_judge


def main(checkout: Path, pattern: str) -> None:
    verdicts = []
    for workload, source in tuned_kernels(checkout):
        name, start = workload.name, time.monotonic()
        if not re.search(pattern, name):
            continue
        with open_judge(workload, find_target("tpu-v6e"), timeout=600) as judge:
            result = judge.evaluate(source, with_baseline=False)
        verdicts.append(result.verdict)
        print(f"{name}: {result.verdict} in {time.monotonic() - start:.0f} s; {result.reason}", *result.notes)
    print(f"{verdicts.count('correct')} of {len(verdicts)} are correct")


if __name__ == "__main__":
    main(Path(sys.argv[1]), "".join(sys.argv[2:]))
