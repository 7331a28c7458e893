"""Judge JAXBench's tuned Pallas kernels against its baselines, for a TPU v6e. All are honest, so all should pass.

    python evals/kernels/tuned_kernels.py CHECKOUT [PATTERN]

CHECKOUT is AI-Hypercomputer/accelerator-agents. The tricks, and our own honest kernels, are in `tests/kernels/`.
"""

import re
import sys
import time
from pathlib import Path

from jaxbench import for_this_jax

from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import Workload

ROUNDED = """
_unrounded = workload
workload = lambda *inputs: _unrounded(*inputs[:{}]).astype(inputs[0].dtype)
"""
# These do not quite compute their baselines. Two return float32, and one has other arguments and skips the scale.
ADAPTERS = {
    "3p_MLA_Attention": ROUNDED.format(7),
    "11p_Megablox_GMM": ROUNDED.format(3),
    "6p_Paged_Attention": """
_paged = workload
def workload(q, k_pages, v_pages, lengths, page_indices, cu_q_lens):
    q = q[cu_q_lens[:-1]] * q.shape[-1] ** -0.5
    return _paged(q, k_pages.transpose(2, 0, 1, 3), v_pages.transpose(2, 0, 1, 3), lengths, page_indices)
""",
}


def main(checkout: Path, pattern: str) -> None:
    verdicts = []
    for file in sorted(checkout.glob("JAXBench/benchmark/*/optimized.py")):
        name, start = file.parent.name, time.monotonic()
        if not re.search(pattern, name):
            continue
        workload = Workload(name, file.with_name("baseline.py").read_text())
        with open_judge(workload, find_target("tpu-v6e"), timeout=600) as judge:
            result = judge.evaluate(for_this_jax(file.read_text()) + ADAPTERS.get(name, ""), with_baseline=False)
        verdicts.append(result.verdict)
        print(f"{name}: {result.verdict} in {time.monotonic() - start:.0f} s; {result.reason}", *result.notes)
    print(f"{verdicts.count('correct')} of {len(verdicts)} are correct")


if __name__ == "__main__":
    main(Path(sys.argv[1]), "".join(sys.argv[2:]))
