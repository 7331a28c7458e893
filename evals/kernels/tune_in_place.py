"""Check and tune three public kernels for a TPU v6e as they are installed. Each winner must beat the defaults.

    pip install --no-deps --target PACKAGES ejkernel==0.0.80.3 beartype chex jaxtyping toolz wadler_lindig
    PYTHONPATH=PACKAGES python evals/kernels/tune_in_place.py [PATTERN] [--evaluations 8]

Two are JAX's own. ejkernel's lies in several files, and is left out if that package cannot be imported.
"""

import argparse
import importlib.util
import re
import sys
import tempfile
import time

import maxagent

_OPS = "jax.experimental.pallas.ops.tpu"
_HEADS = "bf16[2, 8, 2048, 128]"

# Each kernel with its inputs, and its reference.
KERNELS = {
    "flash attention": (
        f"{_OPS}.flash_attention:flash_attention({_HEADS}, {_HEADS}, {_HEADS}, causal=True, sm_scale=128**-0.5)",
        f"{_OPS}.flash_attention:mha_reference_no_custom_vjp",
    ),
    "grouped matmul": (
        f"{_OPS}.megablox:gmm(bf16[rows=2048, k=1024], bf16[8, k, n=1024], i32[8](sum=rows), "
        "preferred_element_type=bf16)",
        "jax.lax:ragged_dot",
    ),
    "ejkernel's cross-entropy": (
        "ejkernel.kernels._pallas.tpu.fused_cross_entropy:fused_cross_entropy"
        "(bf16[rows=1024, vocab=16384], i32[rows](max=vocab - 1), reduction='none')",
        "ejkernel.kernels._xla.fused_cross_entropy:fused_cross_entropy",
    ),
}


def beats_its_defaults(name: str, evaluations: int) -> bool:
    kernel, reference = KERNELS[name]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as runs:
        result = maxagent.tune(kernel, reference=reference, target="tpu-v6e", evaluations=evaluations, runs=runs)
    default, best = result.search.seed, result.search.best
    print(f"{name}, at its defaults: {default.result['verdict']}, {default.result['reason']}")
    if not default.is_correct or best is None or result.change is None:
        return False
    before, after, xla = default.result["time_ms"], best.result["time_ms"], best.result["baseline_ms"]
    where = "the full shape" if best.result["full_shape_checked"] else "a reduced shape"
    print(f"  estimated: defaults {before:.4g} ms, tuned {after:.4g} ms ({before / after:.2f}x), XLA {xla:.4g} ms")
    print(f"  {result.change.values}, correct at {where}; the search took {time.monotonic() - start:.0f} s", flush=True)
    return after < before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--evaluations", type=int, default=8)
    arguments = parser.parse_args()
    names = [name for name in KERNELS if re.search(arguments.pattern, name)]
    present = [name for name in names if importlib.util.find_spec(KERNELS[name][0].partition(".")[0])]
    wins = sum(beats_its_defaults(name, arguments.evaluations) for name in present)
    print(f"{wins} of {len(names)} are correct and beat their defaults; {len(names) - len(present)} are not installed")
    sys.exit(wins < len(names))


if __name__ == "__main__":
    main()
