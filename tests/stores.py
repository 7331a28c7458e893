"""Stores with made-up verdicts, and the leaderboard's server over them."""

import contextlib
import dataclasses
import http.client
import json
import subprocess
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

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


def failed(reason, verdict="invalid", **diagnosis):
    return CheckResult(verdict, reason, "cpu", "estimated", diagnosis=diagnosis).to_json()


def start_run(store, target="cpu", workload=None):
    workload = workload or Workload("my task.py", WORKLOAD, {"rows": 64})
    return store.add_search_run(workload.name, target, {"workload": dataclasses.asdict(workload)})


def add(store, run, source, result, parent=None, note="", operator="step"):
    return store.add_candidate(
        run, source, result, {"jax": "1"}, operator=operator, parent=parent and parent.id, note=note
    )


class Server:
    """`link` is what it printed, and `url` its address without the token."""

    def __init__(self, link):
        parts = urlsplit(link)
        self.link, self.url, self.port = link, f"http://{parts.netloc}", parts.port
        self.token = parts.query.removeprefix("token=")
        self.cookie = f"maxagent-{self.port}={self.token}"

    def ask(self, path, form=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET" if form is None else "POST", path, form and urlencode(form), headers)
            response = connection.getresponse()
            return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())


@contextlib.contextmanager
def served(folder, port=0):
    command = [COMMAND, "leaderboard", "--serve", "--port", str(port), "--runs", folder, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(json.loads("".join(process.stdout.readline() for _ in range(3)))["url"])
        finally:
            process.terminate()
