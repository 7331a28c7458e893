"""Running a suite's entries in several processes, keeping each one's results, and printing the counts."""

import argparse
import concurrent.futures
import json
import multiprocessing
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
from compare import Kind

FAULTS = (Kind.DIFFERS, Kind.RAISES)


@dataclass(frozen=True)
class Record:
    """One sample's outcome. `observed` says what the rewriter had seen: this sample, another, or nothing."""

    kind: str
    observed: str
    sample: str
    detail: str = ""


# From an entry's name, the cap on samples and the seed. It must be a module's own function, to reach other processes.
Runner = Callable[[str, int, int], Iterable[Record]]


def _run_entry(runner: Runner, name: str, cap: int, seed: int, folder: Path | None) -> tuple[list[Record], float]:
    path = folder and folder / f"{name}.cap{cap}.seed{seed}.json"
    if path and path.exists():
        stored = json.loads(path.read_text())
        return [Record(**fields) for fields in stored["records"]], stored["seconds"]
    start = time.process_time()
    records = list(runner(name, cap, seed))
    jax.clear_caches()  # Each compiled program holds memory maps, of which a process may have only so many.
    seconds = time.process_time() - start
    if path:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"records": list(map(asdict, records)), "seconds": seconds}))
        partial.replace(path)
    return records, seconds


def _print_faults(name: str, records: Sequence[Record], shown: int) -> None:
    faults = [record for record in records if record.kind in FAULTS]
    if faults:
        print(f"{name}: {len(faults)} of {len(records)}", flush=True)
    alike = {re.sub(r" at \(.*|\d+", "", record.detail): record for record in reversed(faults)}
    for record in list(alike.values())[:shown]:
        print(f"  {record.sample}, observed on {record.observed}\n    {record.kind}: {record.detail}", flush=True)


def main(description: str, names: Sequence[str], runner: Runner, default_cap: int) -> int:
    """The command line of a suite. The exit status is 1 if any sample differs or raises."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=".*", metavar="REGEX", help="the entries whose whole name matches")
    parser.add_argument("--cap", type=int, default=default_cap, help="samples drawn for each entry and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--results", type=Path, help="a folder that keeps each entry's results, to resume from")
    parser.add_argument("--show", type=int, default=4, help="unlike faults printed for each entry")
    options = parser.parse_args()
    chosen = [name for name in names if re.fullmatch(options.only, name)]
    if not chosen:
        parser.error(f"no entry matches {options.only!r}; names look like {names[0]!r}")
    if options.results:
        options.results.mkdir(parents=True, exist_ok=True)

    jobs = [(runner, name, options.cap, options.seed, options.results) for name in chosen]
    counts: Counter[tuple[str, str]] = Counter()
    wholly_marked, total_seconds = 0, 0.0
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = (pool.map if options.jobs > 1 else map)(_run_entry, *zip(*jobs, strict=True))
        for name, (records, seconds) in zip(chosen, results, strict=True):
            _print_faults(name, records, options.show)
            counts.update((record.kind, record.observed) for record in records)
            wholly_marked += all(record.kind in (Kind.MARKED, Kind.NOT_RUN) for record in records)
            total_seconds += seconds

    print(f"\n{len(chosen)} entries, of which {wholly_marked} are marked or not run throughout.")
    print(f"--cap {options.cap} --seed {options.seed}: {counts.total()} samples in {total_seconds:.0f} CPU-seconds.\n")
    columns = list(dict.fromkeys(observed for _, observed in counts))
    print(f"| Outcome, when observed on | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for kind in Kind:
        print(f"| {kind} | {' | '.join(str(counts[kind, observed]) for observed in columns)} |")
    return int(any(kind in FAULTS for kind, _ in counts))
