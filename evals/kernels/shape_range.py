"""One export for a range of lengths, against the best kernel for each length alone.

    python evals/kernels/shape_range.py [--heads 4] [--runs DIR] [--run ID] [LENGTH ...]

It evolves `attention` for tpu-v6e at lengths from 512 to 8,192, exports the result, and asks the export which kernel it
runs at each length. That kernel's estimate is compared with the lowest among all settings of the seed's knobs, which no
search of those knobs can beat. Those rivals are only estimated, and not checked. `--run` reuses a finished search.
"""

import argparse
import itertools
import runpy
import sys
import tempfile
import time
from pathlib import Path

import jax

import maxagent
from maxagent.judge import find_target, open_judge
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.workload import load_workload

TARGET = "tpu-v6e"
LENGTHS = 512, 700, 1000, 1300, 1536, 2200, 3000, 4400, 5000, 6700, 8191
MOST_SLOWDOWN = 1.1


def all_settings(source: str) -> list[str]:
    knobs = read_knobs(source)
    settings = itertools.product(*(knob.choices for knob in knobs))
    return [write_knobs(source, dict(zip([knob.name for knob in knobs], values, strict=True))) for values in settings]


def slowdown_at(length: int, heads: int, export: Path, runs: Path) -> float:
    """Print one row, and return the export's estimate as a multiple of the best setting's."""
    workload = load_workload("attention", "tpu", {"heads": heads, "seq": length})
    array = jax.ShapeDtypeStruct((heads, length, workload.shape["head_dim"]), "bfloat16")
    name = runpy.run_path(str(export / "kernel.py"))["kernel_for"](array, array, array)
    source = (export / f"{name or 'reference'}.py").read_text()
    with open_judge(workload, find_target(TARGET), cache=runs) as judge:
        own = judge.evaluate(source, skip_correctness=True)
        rivals = [judge.evaluate(rival, skip_correctness=True) for rival in all_settings(workload.seed_source or "")]
    best_ms = min(rival.time_ms for rival in rivals if rival.time_ms)
    own_ms = own.time_ms or float("inf")
    blocks = " × ".join(str(knob.value) for knob in read_knobs(source)) or "the reference"
    print(
        f"| {length:,} | {blocks} | {own_ms:.4f} | {best_ms:.4f} | {own_ms / best_ms:.3f} | {own.speedup or 0:.1f}× |"
    )
    return own_ms / best_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", type=int, nargs="*", default=LENGTHS)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs, run, started = options.runs or Path(scratch) / "runs", options.run, time.monotonic()
        if run is None:
            run = maxagent.evolve(
                "attention",
                target=TARGET,
                shape=f"heads={options.heads},seq=512..8192",
                confirm_seconds=0,
                runs=runs,
                on_progress=lambda update: print(
                    f"{time.monotonic() - started:4.0f} s {update.message}", file=sys.stderr
                ),
            ).run
            print(f"The run {run} took {time.monotonic() - started:.0f} s.")
        export = maxagent.export(run, Path(scratch) / "export", runs=runs).out
        print("| Length | Blocks | Export, ms estimated | Best setting, ms estimated | Ratio | Against XLA |")
        print("|---|---|---|---|---|---|")
        worst = max(slowdown_at(length, options.heads, export, runs) for length in options.lengths)
    print(f"At worst, the export takes {worst:.3f} times as long.")
    sys.exit(worst > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
