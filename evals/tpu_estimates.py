"""Set the TPU time model's estimates beside published measurements of a blocked bfloat16 matmul on a v5e.

    python evals/tpu_estimates.py

The measurements are those of the JAX documentation's "Matrix Multiplication" Pallas tutorial. They were timed from
the host, so each holds about 0.1 ms of dispatch, which the model leaves out.
"""

from maxagent.judge import open_judge
from maxagent.judge.targets import find_target
from maxagent.kernels.knobs import write_knobs
from maxagent.kernels.workload import load_workload

SMALL, LARGE = (128, 128, 128), (512, 1024, 1024)
PUBLISHED_MS = {4096: {SMALL: 11.772, LARGE: 0.8891, None: 0.8273}, 8192: {SMALL: 91.836, LARGE: 6.0994, None: 6.0471}}


def main() -> None:
    for size, timings in PUBLISHED_MS.items():
        workload = load_workload("matmul", "tpu", f"{size}x{size}x{size}")
        with open_judge(workload, find_target("tpu-v5e")) as judge:
            for blocks, published in timings.items():
                knobs = dict(zip(("BLOCK_M", "BLOCK_K", "BLOCK_N"), blocks or SMALL, strict=True))
                result = judge.evaluate(write_knobs(workload.seed_source, knobs), skip_correctness=True)
                estimate = result.time_ms if blocks else result.baseline_ms
                error = estimate / published - 1
                print(f"{size}³ {blocks or 'XLA'}: {estimate:.3g} ms estimated, {published} published ({error:+.0%})")


if __name__ == "__main__":
    main()
