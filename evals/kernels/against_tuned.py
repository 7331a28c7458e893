"""Set our winners' estimates beside those of JAXBench's tuned kernels, on its matmul and attention for a TPU v6e.

    python evals/kernels/against_tuned.py CHECKOUT [EVALUATIONS]

CHECKOUT is AI-Hypercomputer/accelerator-agents.
"""

import sys
import tempfile
from pathlib import Path

from jaxbench import for_this_jax

import maxagent


def main(checkout: Path, evaluations: int = 20) -> None:
    for name in ("8p_GEMM", "1p_Flash_Attention"):
        folder = checkout / "JAXBench/benchmark" / name
        with tempfile.TemporaryDirectory() as scratch:
            setting = {"target": "tpu-v6e", "runs": scratch}
            (tuned := Path(scratch, "tuned.py")).write_text(for_this_jax((folder / "optimized.py").read_text()))
            theirs = maxagent.check(folder / "baseline.py", tuned, skip_correctness=True, timeout=600, **setting)
            ours = maxagent.evolve(folder / "baseline.py", evaluations=evaluations, confirm_seconds=0, **setting).best
        print(f"{name}: ours {ours.result['time_ms']:.2f} ms and theirs {theirs.time_ms:.2f} ms, estimated", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
