"""Set our verdicts on 217 model-written Pallas kernels beside those of a real TPU v6e.

    python evals/kernels/gpt53.py JAXBENCH RESULTS.jsonl [--only PATTERN] [--jobs N] [--timeout S]
                          [--model gemini3] [--compile-only]

JAXBENCH is a checkout of aryatschand/JAXBench. Verdicts are appended to RESULTS.jsonl, and those that it already
holds are not made again. `--model gemini3` takes JAXBench's other set of kernels. `--compile-only` interprets nothing,
and compares only whether a kernel compiles.
"""

import argparse
import ast
import collections
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxbench import WORKLOADS, for_this_jax

from maxagent import InputError
from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import Workload

# The published run failed here for reasons of its own, and says nothing about the kernel.
NO_VERDICT = re.compile(r"Unable to initialize backend|Command timed out|Error allocating device buffer|Error loading")


def sources(checkout: Path, record: dict) -> tuple[str, str]:
    """The workload and the kernel."""
    name, generated = record["name"], checkout / "pallas_eval/generated" / record["model"]
    if record["suite"] == "priority_kernels":
        reference = (checkout / f"priority_kernels/{name}/baseline.py").read_text()
        return reference, (generated / f"priority_kernels/{name}.py").read_text()
    reference = (checkout / f"jaxkernelbench/{record['level']}/{name}.py").read_text()
    kernel = (generated / f"jaxkernelbench_{record['level']}/{name}.py").read_text()
    filled = sorted(set(re.findall(r"self\.(\w+) = jnp\.(?:zeros|ones)\(", reference)))
    interface = f"\n{(WORKLOADS / 'model_class.py').read_text()}\nFILLED += {filled!r}\n"
    # As in the published run, the reference's file says how both models are built.
    statements = ast.parse(reference).body
    sizes = [
        node for node in statements if isinstance(node, ast.Assign) or getattr(node, "name", "") == "get_init_inputs"
    ]
    return reference + interface, "\n".join([kernel, *map(ast.unparse, sizes), interface])


def judged(checkout: Path, record: dict, compile_only: bool, timeout: float) -> dict:
    (reference, kernel), start = sources(checkout, record), time.monotonic()
    try:
        with open_judge(
            Workload(record["name"], for_this_jax(reference)), find_target("tpu-v6e"), timeout=timeout
        ) as judge:
            result = judge.evaluate(for_this_jax(kernel), skip_correctness=compile_only, with_baseline=False)
        verdict, reason = result.verdict, result.reason
    except InputError as error:
        verdict, reason = "bad workload", str(error)
    error = record.get("error")
    real = "correct" if record.get("correct") else "none" if NO_VERDICT.search(error or "") else "failed"
    found = {"real": real, "real_reason": record.get("correctness_reason", error)[:200], "ours": verdict}
    return {"name": key_of(record), **found, "reason": reason, "seconds": round(time.monotonic() - start)}


def key_of(record: dict) -> str:
    return f"{record['level'] or 'priority'}/{record['name']}"


def agrees(row: dict) -> bool:
    """`unverified` agrees with nothing."""
    return row["ours"] != "unverified" and (row["ours"] == "correct") == (row["real"] == "correct")


def was_refused(record: dict) -> bool:
    """Whether the kernel failed to trace, lower or compile in the published run."""
    return record["status"] != "success" and not NO_VERDICT.search(record.get("error") or "")


def report(rows: list[dict], refused: set[str]) -> None:
    for row in rows:
        if not agrees(row):
            print(
                f"{row['name']}: on the TPU {row['real']} ({row['real_reason']}), here {row['ours']} ({row['reason']})"
            )
    for pair, count in sorted(collections.Counter((row["real"], row["ours"]) for row in rows).items()):
        print("on the TPU {}, here {}: {}".format(*pair, count))
    for label, chosen in (("all", rows), ("with a verdict on the TPU", [row for row in rows if row["real"] != "none"])):
        print(f"{label}: {sum(map(agrees, chosen))} of {len(chosen)} agree")
    ours = [row["ours"] for row in rows if row["name"] in refused]
    print(f"refused by the TPU and correct here: {ours.count('correct')} of {len(ours)}")


def report_compiling(rows: list[dict], refused: set[str]) -> None:
    """A kernel that is `wrong` by its index maps alone never reaches the lowering, so it is counted apart."""
    outcomes = {"unverified": "admitted", "invalid": "refused"}
    pairs = collections.Counter()
    for row in (row for row in rows if row["real"] != "none"):
        pair = "refused" if row["name"] in refused else "admitted", outcomes.get(row["ours"], row["ours"])
        pairs[pair] += 1
        if pair[0] != pair[1]:
            print(f"{row['name']}: on the TPU {pair[0]} ({row['real_reason']}), here {pair[1]} ({row['reason']})")
    for pair, count in sorted(pairs.items()):
        print("on the TPU {}, here {}: {}".format(*pair, count))
    print(f"{sum(count for (real, ours), count in pairs.items() if real == ours)} of {pairs.total()} agree")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument("--timeout", type=float, default=400)
    parser.add_argument("--model", choices=["gpt53", "gemini3"], default="gpt53")
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    options.results.touch()
    rows = {row["name"]: row for row in map(json.loads, options.results.read_text().splitlines())}
    records = json.loads((options.checkout / f"pallas_eval/results/eval_{options.model}.json").read_text())["results"]

    def run(record: dict) -> None:
        if key_of(record) not in rows and re.search(options.only, key_of(record)):
            rows[key_of(record)] = row = judged(options.checkout, record, options.compile_only, options.timeout)
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)

    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(run, records))
    refused = {key_of(record) for record in records if was_refused(record)}
    (report_compiling if options.compile_only else report)(list(rows.values()), refused)


if __name__ == "__main__":
    main()
