"""Migrate KernelBench's levels 1 to 3 at reduced sizes, with no examples file.

    python evals/migration/kernelbench.py CHECKOUT [--only PATTERN] [--keep FOLDER]

CHECKOUT is ScalingIntelligence/KernelBench. The integers in a problem's top-level constants are capped at the
smallest limit at which it still runs; the model's code is not touched.
"""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import maxagent

BATCH = 25
# A cap on all sizes, and one on the batch.
LIMITS = [(cap, batch) for cap in (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 2**40) for batch in (2, cap)]
FIRST_THAT_RUNS = """
import json, resource, sys, torch
resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30,) * 2)
for name, versions in json.load(sys.stdin).items():
    for source in versions:
        try:
            exec(source, problem := {"__name__": "problem"})
            with torch.no_grad():
                problem["Model"](*problem["get_init_inputs"]()).eval()(*problem["get_inputs"]())
        except Exception:
            continue
        open(name, "w", encoding="utf-8").write(source)
        break
"""


def capped(source: str, cap: int, batch: int) -> str:
    """Constants that are computed from others follow them."""
    lines, tree = source.splitlines(), ast.parse(source)
    for statement in reversed(tree.body):
        if isinstance(statement, ast.Assign):
            limit = batch if ast.unparse(statement.targets[0]).lower() == "batch_size" else cap
            if isinstance(statement.value, ast.BinOp) and not any(
                isinstance(node, ast.Name) for node in ast.walk(statement.value)
            ):
                statement.value = ast.Constant(eval(ast.unparse(statement.value)))
            for node in ast.walk(statement.value):
                if isinstance(node, ast.Constant) and type(node.value) is int:
                    node.value = min(node.value, limit)
            on_its_line = [other for other in tree.body if other.lineno == statement.lineno]
            lines[statement.lineno - 1 : statement.end_lineno] = ["; ".join(map(ast.unparse, on_its_line))]
    return "\n".join(lines) + "\n"


def run_batch(folder: Path, files: list[Path]) -> list[str]:
    source = folder / "src"
    source.mkdir(parents=True)
    problems = {
        f"{file.parent.name}_{file.name}": [capped(file.read_text("utf-8"), *limits) for limits in LIMITS]
        for file in files
    }
    subprocess.run(
        [sys.executable, "-c", FIRST_THAT_RUNS],
        cwd=source,
        input=json.dumps(problems),
        text=True,
        capture_output=True,
        check=True,
    )
    result = maxagent.migrate(source, folder / "out", runs=folder)
    models = {module.file: module for module in result.modules if module.name == "Model"}
    statuses = []
    for name in problems:
        statuses.append(models[name].status if name in models else "does not run in PyTorch at any cap")
        if statuses[-1] != "verified":
            print(folder.name, name, statuses[-1], models[name].reason if name in models else "", flush=True)
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", default="", help="take the problems whose path matches")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the problems and their migrations")
    options = parser.parse_args()
    files = sorted(options.checkout.glob("KernelBench/level[123]/*.py"), reverse=True)
    files = [file for file in files if re.search(options.only, file.as_posix())]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        root, starts = options.keep or Path(scratch), range(0, len(files), BATCH)
        batches = threads.map(lambda start: run_batch(root / f"batch_{start}", files[start : start + BATCH]), starts)
        statuses = [status for batch in batches for status in batch]
    print(
        f"{statuses.count('verified')} of {len(statuses)} verified ({statuses.count('verified') / len(statuses):.1%})"
    )


if __name__ == "__main__":
    main()
