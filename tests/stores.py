"""Stores with made-up verdicts, and the leaderboard's server over them."""

import contextlib
import dataclasses
import json
import subprocess

from command import COMMAND

from maxagent.judge import CheckResult
from maxagent.kernels.workload import Workload

WORKLOAD = """import jax
CONFIG = {"rows": 4096}
create_inputs = lambda: (jax.random.normal(jax.random.key(0), (CONFIG["rows"], 128)), 3.0)
workload = lambda x, factor: {"scaled": jax.numpy.tanh(x) * factor}
"""
ROOFLINE = {"flops": 5e8, "bytes": 1e6, "peak_flops_per_second": 1e12, "peak_bytes_per_second": 1e11}


def timed(time_ms, evidence="estimated", **more):
    figures = time_ms, 2.0, 0.5, 2.0 / time_ms, 0.5 / time_ms, 1.0, [[[8, 128]]]
    return CheckResult(
        "correct", "matches the reference", "cpu", evidence, *figures, roofline=ROOFLINE, **more
    ).to_json()


def failed(reason, verdict="invalid"):
    return CheckResult(verdict, reason, "cpu", "estimated").to_json()


def start_run(store, target="cpu", workload=None):
    workload = workload or Workload("my task.py", WORKLOAD, {"rows": 64})
    return store.add_run("evolve", workload.name, target, {"workload": dataclasses.asdict(workload)})


def add(store, run, source, result, parent=None, note="", operator="step"):
    return store.add_candidate(
        run, source, result, {"jax": "1"}, operator=operator, parent=parent and parent.id, note=note
    )


@contextlib.contextmanager
def served(folder):
    command = [COMMAND, "leaderboard", "--serve", "--port", "0", "--runs", folder, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield json.loads("".join(server.stdout.readline() for _ in range(3)))["url"].rstrip("/")
        finally:
            server.terminate()
