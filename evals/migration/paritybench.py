"""Migrate a seeded sample of ParityBench's cases, and check the verified ones independently.

    python evals/migration/paritybench.py CHECKOUT [--cases 320] [--seed 0] [--keep FOLDER]

CHECKOUT is jansel/pytorch-jit-paritybench. Only files whose name has an even SHA-1 are read; the others are held out.
Each file flattens a project behind a preamble of mocks, so a case is cut out with just the definitions that it needs.
"""

import argparse
import ast
import collections
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from independent import independent_errors

import maxagent

BATCH = 40
# What the preamble provides, in the spellings that cases rely on.
AMBIENT = """
import abc, collections, copy, enum, functools, inspect, itertools, logging, math, numbers, numpy, random, re, time
import types, typing, warnings, torch
import numpy as np
from torch import Tensor
from torch.autograd import Function
from torch.nn import Module, MSELoss, ReLU
xrange = range
class DummyBlock(torch.nn.ReLU):
    expansion = 1
def _mock_layer(in_features=None, out_features=None, *args, **kwargs):
    return torch.nn.Linear(in_features, out_features, **kwargs) if in_features and out_features else DummyBlock()
class _mock_config(dict):
    __getattr__ = dict.__getitem__
"""
RUNS_IN_PYTORCH = """
import importlib, json, signal, sys, torch
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
working = []
for case in json.load(sys.stdin):
    try:
        signal.alarm(60)
        names = {"torch": torch, **vars(importlib.import_module(case["module"]))}
        eval(case["model"], names).eval()(*eval(f"[{case['inputs']}]", names))
        working.append(case)
    except BaseException:
        pass
open("../working.json", "w").write(json.dumps(working))
"""


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def definitions(statements: list[ast.stmt]) -> dict[str, list[ast.stmt]]:
    """The statements that bind each name, with imports split up so that a case takes only what it uses."""
    found = collections.defaultdict(list)
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single = type(statement)(**{**vars(statement), "names": [alias]})
                name = alias.asname or alias.name.split(".")[0]
                # The benchmark merges torch.functional and torch.nn.functional, which projects both import as F.
                is_other_f = ast.unparse(single) in (
                    "import torch.functional as F",
                    "from torch import functional as F",
                )
                found[name] = [single] if not is_other_f else ast.parse("import torch.nn.functional as F").body
                found[name][0].lineno = -1
        elif isinstance(statement, ast.ClassDef | ast.FunctionDef):
            found[statement.name].append(statement)
        elif isinstance(statement, ast.Assign):
            for name in names_in(statement.targets[0]):
                found[name].append(statement)
    return found


def cut_out(file: Path, index: int) -> tuple[str, dict[str, str]]:
    text = file.read_text(encoding="utf-8")
    body, _, footer = text.partition("wraps = functools.wraps\n")[2].rpartition("\nTESTCASES = [")
    body = body.rpartition("\nimport torch\nfrom torch.nn import MSELoss, ReLU")[0]
    cls, constructor, call, _ = ast.parse(f"[{footer}").body[0].value.elts[index].elts
    available, needed = definitions(ast.parse(AMBIENT + body).body), {}
    pending = names_in(cls) | names_in(constructor) | names_in(call)
    while pending:
        name = pending.pop()
        for statement in available.pop(name, ()):
            needed[id(statement)] = statement
            pending |= names_in(statement)
    source = "\n\n".join(ast.unparse(node) for node in sorted(needed.values(), key=lambda node: node.lineno)) + "\n"
    args, kwargs = map(ast.unparse, constructor.body.elts)
    inputs = ", ".join(map(ast.unparse, call.body.elts[0].elts))
    source += f"\n\ndef build_case():\n    return {cls.id}(*{args}, **{kwargs})\n"
    return source, {"name": cls.id, "model": "build_case()", "inputs": inputs, "origin": file.name}


def draw(checkout: Path, count: int, seed: int) -> list[tuple[Path, int]]:
    files = sorted(checkout.glob("generated/test_*.py"))
    even = [file for file in files if hashlib.sha1(file.name.encode()).digest()[0] % 2 == 0]
    cases = [(file, index) for file in even for index in range(file.read_text("utf-8").count("*TESTCASES["))]
    return random.Random(seed).sample(cases, count)


def example_line(case: dict[str, str]) -> str:
    class Qualify(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Name:
            return node if node.id == "torch" else ast.Name(f"{case['module']}.{node.id}")

    example = Qualify().visit(ast.parse(f"{case['model']}, [{case['inputs']}], {{}}"))
    return f"    import {case['module']}\n    yield {ast.unparse(example)}\n"


def migrated(folder: Path, cases: list[dict[str, str]]) -> Any:
    (folder / "examples.py").write_text("import torch\ndef examples():\n" + "".join(map(example_line, cases)))
    return maxagent.migrate(folder / "src", folder / "out", examples=folder / "examples.py", runs=folder)


def run_batch(folder: Path, drawn: list[tuple[int, tuple[Path, int]]]) -> list[dict[str, object]]:
    if (folder / "cases.json").exists():
        return json.loads((folder / "cases.json").read_text())
    shutil.rmtree(folder, ignore_errors=True)
    source = folder / "src"
    source.mkdir(parents=True)
    cases = []
    for number, (file, index) in drawn:
        try:
            text, case = cut_out(file, index)
        except SyntaxError:  # It does not run in PyTorch either.
            continue
        (source / f"case_{number}.py").write_text(text, encoding="utf-8")
        cases.append({**case, "module": f"case_{number}"})
    command = [sys.executable, "-B", "-c", RUNS_IN_PYTORCH]
    subprocess.run(command, cwd=source, input=json.dumps(cases), text=True, capture_output=True, check=True)
    cases = json.loads((folder / "working.json").read_text())

    result = migrated(folder, cases)
    modules = {(module.file, module.name): module for module in result.modules}
    for case in cases:
        module = modules.get((f"{case['module']}.py", case["name"]))
        case["status"] = module.status if module else "unsupported"
        case["reason"] = module.reason if module else result.problems.get(f"{case['module']}.py", "not listed")
        case["jit"] = bool(module and module.jittable)
    verified = [case for case in cases if case["status"] == "verified"]
    fresh = [{**case, "inputs": case["inputs"].replace("torch.rand(", "torch.randn(")} for case in verified]
    for case, error in zip(verified, independent_errors(source, result.out, fresh), strict=True):
        case["independent_error"] = error
    for case in cases:
        if case["status"] != "verified" or case["independent_error"] > 1e-4:
            print(
                folder.name,
                case["module"],
                case["name"],
                case["status"],
                case["reason"],
                case.get("independent_error", ""),
                flush=True,
            )
    (folder / "cases.json").write_text(json.dumps(cases))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cases", type=int, default=320)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="where to leave the migrations; the same draw resumes from there")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    drawn = list(enumerate(draw(options.checkout, options.cases, options.seed)))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        root, starts = options.keep or Path(scratch), range(0, len(drawn), BATCH)
        batches = threads.map(lambda start: run_batch(root / f"batch_{start}", drawn[start : start + BATCH]), starts)
        cases = [case for batch in batches for case in batch]
    verified = [case for case in cases if case["status"] == "verified"]
    errors = [case["independent_error"] for case in verified]
    print(f"{len(cases)} of {len(drawn)} drawn cases run in PyTorch")
    jittable = sum(case["jit"] for case in verified)
    print(f"{len(verified)} verified ({len(verified) / len(cases):.1%}), {jittable} of them under jit")
    empty = sum("no finite number" in case["reason"] for case in cases)
    print(f"{empty} of the others return no number in PyTorch, so that nothing can be compared")
    agreeing, disagreeing = sum(error <= 1e-4 for error in errors), sum(error > 1e-4 for error in errors)
    print(f"independently, {agreeing} agree and {disagreeing} disagree; PyTorch cannot repeat the rest")


if __name__ == "__main__":
    main()
