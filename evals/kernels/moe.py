"""Expert layers on a TPU 7x. All times are estimates.

    python evals/kernels/moe.py search RUNS [EVALUATIONS]    evolve `fused-moe`
    python evals/kernels/moe.py exchanges                    all-to-all against all-reduce, over token counts

`exchanges` only estimates. `tests/judge/targets/test_tpu_slices.py` checks that both exchanges are correct.
"""

import dataclasses
import itertools
import sys

import maxagent
from maxagent.judge import Judge, find_target, open_judge
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.workload import load_workload

SLICE = "tpu7x:2x2x1"
TOKEN_COUNTS = 64, 256, 1024, 4096, 16384, 65536
EXPERTS_PER_TOKEN = 2, 8
CAPACITIES = 256, 512


def search(runs: str, evaluations: str = "60") -> None:
    limits = {"evaluations": int(evaluations), "confirm_seconds": 0, "timeout": 600}
    result = maxagent.evolve(
        "fused-moe", target="tpu-7x", **limits, runs=runs, on_progress=lambda update: print(update.message, flush=True)
    )
    best, knobs = result.best.result, {knob.name: knob.value for knob in read_knobs(result.best.source)}
    print(f"Evaluation {result.best.number + 1} of {result.evaluations} wins with {knobs}: {best['time_ms']:.3f} ms,")
    print(f"{best['roofline_fraction']:.1%} of the roofline and {best['speedup']:.2f}× XLA, estimated")


def best_time(judge: Judge, exchange: str) -> float:
    """The least estimate over a few capacities, with the largest blocks."""
    times = []
    for capacity in CAPACITIES:
        knobs = {"EXCHANGE": exchange, "CAPACITY": capacity, "BLOCK_WIDTH": 512, "BLOCK_HIDDEN": 2048}
        source = write_knobs(judge.workload.seed_source, knobs)
        result = judge.evaluate(source, skip_correctness=True, with_baseline=False)
        if result.time_ms is None or result.time_is_lower_bound:
            sys.exit(f"{knobs} has no estimate: {result.reason} {' '.join(result.notes)}")
        times.append(result.time_ms)
    return min(times)


def exchanges() -> None:
    for chosen in EXPERTS_PER_TOKEN:
        print(f"Each token chooses {chosen} experts")
        compare_exchanges(chosen)


def compare_exchanges(chosen: int) -> None:
    print("| Tokens | All-to-all, ms | All-reduce, ms |")
    winners = {}
    for tokens in TOKEN_COUNTS:
        workload = load_workload("expert-parallel-moe", "tpu", f"{tokens}x160x6144x2560")
        other_routing = f"\nimport functools\nrouting = functools.partial(routing, chosen={chosen})\n"
        workload = dataclasses.replace(workload, source=workload.source + other_routing)
        with open_judge(workload, find_target(SLICE)) as judge:
            all_to_all, all_reduce = best_time(judge, "all_to_all"), best_time(judge, "replicate")
        print(f"| {tokens:,} | {all_to_all:.3g} | {all_reduce:.3g} |", flush=True)
        winners[tokens] = "all-to-all" if all_to_all < all_reduce else "all-reduce"
    crossovers = [(few, many) for few, many in itertools.pairwise(TOKEN_COUNTS) if winners[few] != winners[many]]
    for few, many in crossovers:
        print(f"Between {few:,} and {many:,} tokens, {winners[many]} overtakes {winners[few]}")
    if not crossovers:
        print(f"There is no crossover: {winners[TOKEN_COUNTS[0]]} is faster throughout")


if __name__ == "__main__":
    {"search": search, "exchanges": exchanges}[sys.argv[1]](*sys.argv[2:])
