"""Jobs with several shapes, whose searches and verdicts are made up. The kernels and the workload are real."""

import dataclasses
import functools
import math

from judging import kernel, task_of
from stores import add, timed

import maxagent
from maxagent.evolve.runner import Runner
from maxagent.evolve.shapes.judges import Judges
from maxagent.judge import CheckResult
from maxagent.kernels.knobs import read_knobs

# The reference reads its size from `CONFIG`, as many do.
WORKLOAD = """import jax
CONFIG = {"rows": 64, "columns": 128}
create_inputs = lambda: jax.random.normal(jax.random.key(0), (CONFIG["rows"], CONFIG["columns"]))
workload = lambda x: jax.numpy.tanh(x) * CONFIG["rows"]
"""
KERNEL = kernel("""
BLOCK = 256
KNOBS = {"BLOCK": [32, 64, 128, 256]}

def by_blocks(body, x, first="parallel"):
    if len(x) == 333:
        raise ValueError("not 333")
    options = pltpu.CompilerParams(dimension_semantics=(first, "parallel"))
    return by_rows(body, x, BLOCK, lambda i, j: (i, 0), grid=(pl.cdiv(len(x), BLOCK), 1), compiler_params=options)

@jax.custom_vjp
def workload(x):
    return by_blocks(lambda rows: jnp.tanh(rows) * len(x), x)

def backward(x, g):
    return (g * by_blocks(lambda rows: len(x) / jnp.cosh(rows) ** 2, x, "arbitrary"),)

workload.defvjp(lambda x: (workload(x), x), backward)
""")


@functools.cache
def block_of(source):
    return read_knobs(source)[0].value


def cost(block, rows):
    """Each step has an overhead, and the last block is padded."""
    return math.ceil(rows / block) * (block + 16)


def made_up_result(source, shape, verdict):
    if verdict != "correct":
        return CheckResult(verdict, "it is made up to be", "cpu", "estimated")
    time_ms = cost(block_of(source), shape["rows"])
    baseline_ms = 3 * shape["rows"] - 100  # XLA wins up to 64 rows or so.
    return dataclasses.replace(CheckResult.from_json(timed(time_ms)), speedup=max(baseline_ms, 1) / time_ms)


class MadeUpJob:
    """`verdict` is a function of a block and the rows. `checks` gets the block and the rows of each check."""

    def __init__(self, monkeypatch, folder, verdict=lambda block, rows: "correct"):
        self.runs, self.checks, self.workload = folder / "runs", [], folder / "task.py"
        self.workload.write_text(WORKLOAD)

        def search(runner, run):
            result = made_up_result(KERNEL, run.settings["workload"]["shape"], "correct")
            add(runner._store, run, KERNEL, result.to_json())
            return {"stopped_because": "it is made up", "best": None}

        def check(judges, source, shape, **options):
            self.checks.append((block_of(source), shape["rows"]))
            return made_up_result(source, shape, verdict(*self.checks[-1]))

        monkeypatch.setattr(Runner, "_search", search)
        monkeypatch.setattr(Judges, "task", lambda judges, shape: task_of(*shape.values(), grad=judges.workload.grad))
        monkeypatch.setattr(Judges, "time", lambda judges, source, shape: made_up_result(source, shape, "correct"))
        monkeypatch.setattr(Judges, "check", check)

    def evolve(self, shape, target="tpu-v6e", **options):
        return maxagent.evolve(self.workload, shape=shape, target=target, runs=self.runs, **options)
