"""Set the TPU time model's estimates beside published measurements.

    python evals/tpu_estimates.py JAXBENCH
    PYTHONPATH=TOKAMAX python evals/tpu_estimates.py --ironwood TOKAMAX

JAXBENCH is a clone of aryatschand/JAXBench with its history; the measurements are in `tpu_timings.csv`.
TOKAMAX is a checkout of openxla/tokamax, whose kernels need `pip install qwix immutabledict`.
"""

import argparse
import collections
import csv
import itertools
import json
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from jaxbench import WORKLOADS, at_commit, for_this_jax

from maxagent import InputError
from maxagent.judge import open_judge
from maxagent.judge.targets import find_target
from maxagent.kernels.workload import Workload

SHORTEST_MS = 0.5
# The constants were fitted to these Pallas families and to the odd-numbered XLA programs, and to nothing else.
FITTED_PALLAS = ("matmul/pallas", "8p_GEMM", "1p_Flash_Attention", "6p_Paged_Attention")


@dataclass
class Row:
    chip: str
    family: str
    name: str
    source: str
    published_ms: float
    group: str  # Rows of one group do the same work, so their order can be checked.
    is_pallas: bool = True
    is_fitted: bool = False
    estimate_ms: float | None = None

    @property
    def error(self) -> float:
        return self.estimate_ms / self.published_ms - 1 if self.estimate_ms else float("inf")


def configured(file: str, **settings: object) -> str:
    return f"{(WORKLOADS / file).read_text()}\nSETTINGS.update({settings!r})\n"


def published_rows(checkout: Path) -> Iterator[Row]:
    for line in csv.DictReader(Path(__file__).with_name("tpu_timings.csv").read_text().splitlines()):
        program, commit = line["program"], line["source"].partition("@")[2]
        if line["settings"]:
            size, *blocks = map(int, line["settings"].split())
            source = configured("blocked_matmul.py", size=size, blocks=blocks, transposed="transposed" in program)
            family, name, group, is_pallas = program, f"{program} {line['settings']}", f"{program} {size}", bool(blocks)
        else:
            source = for_this_jax(at_commit(checkout, commit, f"benchmark/{program}"))
            family = group = program.partition("/")[0]
            name, is_pallas = f"{program}@{commit}", "optimized" in program
        is_fitted = family in FITTED_PALLAS if is_pallas else family.partition("_")[0][-2] in "13579"
        yield Row(line["chip"], family, name, source, float(line["ms"]), group, is_pallas, is_fitted)


def ironwood_rows(checkout: Path) -> Iterator[Row]:
    """Every other record with evenly drawn groups and no activation."""
    records = json.loads((checkout / "tokamax/data/autotuning/tpu7x/pallas_mosaic_tpu_ragged_dot.json").read_text())
    calls = [(json.loads(key), timings) for key, timings in records.items() if timings]
    plain = [pair for pair in calls if pair[0]["activation"] is None and isinstance(pair[0]["group_sizes"], dict)]
    for call, timings in plain[::2]:
        config, timing = next(iter(timings.items()))
        contracted = call["ragged_dot_dimension_numbers"]["dot_dimension_numbers"][0][1][0]
        shapes = {side: json.loads(call[side].removeprefix("bf16")) for side in ("lhs", "rhs")}
        settings = {**shapes, **json.loads(config), "groups": call["group_sizes"]["num_groups"]}
        source = configured("tokamax_ragged_dot.py", contracted=contracted, **settings)
        family = ("weight gradient", "forward", "input gradient")[contracted]
        name = f"{family} {call['lhs']} {call['rhs']}"
        yield Row("tpu-7x", family, name, source, statistics.median(timing["evaluation_times_ms"]), name)


def estimate(row: Row) -> None:
    try:
        with open_judge(Workload(row.name, row.source), find_target(row.chip)) as judge:
            baseline = judge.estimated_baseline()
        row.estimate_ms, notes = baseline["seconds"] and 1e3 * baseline["seconds"], baseline["notes"]
    except InputError as error:
        notes = [str(error)]
    print(f"{row.name}: {row.estimate_ms or 0:.3f} for {row.published_ms} ms, {row.error:+.0%}", *notes, flush=True)


def report(rows: list[Row]) -> None:
    """A row without an estimate counts as an infinite error."""
    kinds = collections.defaultdict(list)
    for row in rows:
        if row.published_ms > SHORTEST_MS or not row.is_pallas:
            kind = "Pallas" if row.is_pallas else "XLA"
            kinds[kind, "all"].append(abs(row.error))
            kinds[kind, "fitted" if row.is_fitted else "held out"].append(abs(row.error))
    for (kind, part), errors in sorted(kinds.items()):
        close = sum(error <= 0.25 for error in errors)
        print(f"{kind}, {part}: {close} of {len(errors)} within 25%, median error {statistics.median(errors):.1%}")
    estimated = sorted((row for row in rows if row.estimate_ms), key=lambda row: row.published_ms)
    pairs = [(one, other) for one, other in itertools.combinations(estimated, 2) if one.group == other.group]
    for kind, is_tuning in (("of Pallas settings", True), ("of a Pallas kernel and XLA", False)):
        chosen = [(one, other) for one, other in pairs if (one.is_pallas and other.is_pallas) == is_tuning]
        swapped = [f"{one.name} and {other.name}" for one, other in chosen if one.estimate_ms >= other.estimate_ms]
        print(f"{len(chosen) - len(swapped)} of {len(chosen)} pairs {kind} are in the right order", *swapped, sep="\n ")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--ironwood", action="store_true")
    options = parser.parse_args()
    rows = list((ironwood_rows if options.ironwood else published_rows)(options.checkout))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        list(threads.map(estimate, rows))
    report(rows)


if __name__ == "__main__":
    main()
