"""How long pages take with 10,000 candidates in a run, while another process adds to it.

python evals/common/leaderboard_speed.py

The candidates are 250 variants of the matmul seed, over and over, with made-up verdicts. One is rejected, and so are
its copies. The writer adds 10 a second, far more than a search.
"""

import dataclasses
import http.client
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from urllib.parse import urlsplit

from maxagent.judge import CheckResult
from maxagent.kernels.workload import load_workload
from maxagent.leaderboard.reviews import review
from maxagent.runs import Store

COUNT, VARIANTS, REQUESTS = 10_000, 250, 30
WORKLOAD = load_workload("matmul", "amd")
ROOFLINE = {"flops": 4e12, "bytes": 1e9, "peak_flops_per_second": 1e15, "peak_bytes_per_second": 5e12}


def add_candidates(folder, count, pause):
    with Store(folder) as store:
        run, recent = store.search_run(None), [None]
        for number in range(count):
            time_ms = 5 + 20 * random.random() + 1000 / (number + 100)
            figures = time_ms, 9.0, 4.0, 9 / time_ms, 4 / time_ms, 1.0
            result = CheckResult("correct", "matches", "mi300x", "estimated", *figures, roofline=ROOFLINE)
            if number % 3 == 1:
                reason = f"it needs {number} KiB of LDS, and has 64"
                result = CheckResult("invalid", reason, "mi300x", "estimated", diagnosis={"stage": "compile"})
            source = WORKLOAD.seed_source.replace("BLOCK_M = 64", f"BLOCK_M = {number % VARIANTS}")
            lineage = {"operator": "step", "parent": random.choice(recent), "note": f"BLOCK_M 64 → {number}"}
            recent = [*filter(None, recent[-20:]), store.add_candidate(run, source, result.to_json(), {}, **lineage).id]
            time.sleep(pause)
    return recent[-1]


def main(folder):
    with Store(folder) as store:
        run = store.add_search_run("matmul", "mi300x", {"workload": dataclasses.asdict(WORKLOAD)}).id
    start = time.process_time()
    last = add_candidates(folder, COUNT, 0)
    print(f"Storing a candidate: {1e3 * (time.process_time() - start) / COUNT:.1f} ms of CPU time")
    review(last, "rejected", runs=folder)
    writer = multiprocessing.Process(target=add_candidates, args=(folder, COUNT, 0.1), daemon=True)
    command = [sys.executable, "-m", "maxagent", "leaderboard", "--serve", "--port", "0", "--runs", folder, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = urlsplit(json.loads("".join(server.stdout.readline() for _ in range(3)))["url"])
            writer.start()
            views = "", "?sort=change&reverse=True&page=100", "?show=failed&search=needs"
            for path in (
                "/",
                *(f"/runs/{run}{view}" for view in views),
                f"/candidates/{last}?against=seed",
                "/revision",
            ):
                times = [seconds_to_get(link, path) for _ in range(REQUESTS)]
                print(f"{path}: median {1e3 * statistics.median(times):.0f} ms, slowest {1e3 * max(times):.0f} ms")
        finally:
            writer.kill()
            server.terminate()


def seconds_to_get(link, path):
    start, connection = time.perf_counter(), http.client.HTTPConnection(link.netloc)
    connection.request("GET", f"{path}{'&' if '?' in path else '?'}{link.query}")
    response = connection.getresponse()
    assert response.status == 200 and response.read()
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
