"""What a night does to a job. The workload is tiny, so that the time goes to the machinery.

python evals/kernels/overnight.py kills [COUNT]      SIGKILL at random moments, and resume
python evals/kernels/overnight.py cluster [COUNT]    lose one of two Ray nodes, both on this machine's loopback
python evals/kernels/overnight.py memory [COUNT]     the driver's memory and the scratch files over many evaluations
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from maxagent.runs import Candidate, Store

WORKLOAD = f"""
import jax

A = 0
B = 0
KNOBS = {{"A": {list(range(64))}, "B": {list(range(64))}}}


def create_inputs():
    return jax.random.normal(jax.random.key(0), (64, 256))


def workload(x):
    return 2 * x[::-1][::-1] if A % 2 else 2 * x
"""
START = ("double.py", "--from", "double.py")


def evolve(*arguments: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "maxagent", "evolve", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def commits(job: subprocess.Popen) -> Iterator[str]:
    return (line for line in job.stderr if line.startswith("["))


def stored() -> list[Candidate]:
    with Store("runs") as store:
        return store.candidates(store.search_run(None))


def scratch_bytes() -> int:
    total = 0
    for file in Path(tempfile.gettempdir()).glob("maxagent-*.tmp/**/*"):
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def kills(count: int = 20) -> None:
    generator, announced, survivors = random.Random(0), set(), 0
    for number in range(count):
        with evolve(*(("--resume",) if number else (*START, "--target", "tpu-v6e", "--time", "8h"))) as job:
            # Some die while they start, and the others while they search.
            if not number or generator.random() < 0.7:
                announced.add(next(commits(job)).split()[1])
            time.sleep(generator.uniform(0, 5))
            descendants = psutil.Process(job.pid).children(recursive=True)
            job.kill()
            survivors += sum(process.status() != "zombie" for process in psutil.wait_procs(descendants, 20)[1])
            announced.update(line.split()[1] for line in commits(job))
    candidates = stored()
    lost, repeated = (
        announced - {row.id for row in candidates},
        len(candidates) - len({row.source for row in candidates}),
    )
    print(f"{count} kills, {len(candidates)} stored: {len(lost)} lost, {repeated} repeated, {survivors} processes left")


def cluster(count: int = 6) -> None:
    # Without these, Ray would look for cloud metadata and listen on every interface.
    Path("ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(Path.cwd()), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex(), RAY_TMPDIR=str(Path.cwd()))
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 * 2**20}
    nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        second = nodes.add_node(**node)
        with evolve(*START, "--evaluations", count, "--ray-address", nodes.address) as job:
            for number, _ in enumerate(commits(job), 1):
                if number == count // 2:
                    nodes.remove_node(second, allow_graceful=False)
    finally:
        nodes.shutdown()
    candidates = stored()
    different, correct = len({row.source for row in candidates}), sum(row.is_correct for row in candidates)
    print(f"exit {job.returncode}: {len(candidates)} evaluations, {different} of them different and {correct} correct")


def memory(count: int = 2000) -> None:
    with evolve(*START, "--target", "cpu", "--evaluations", count) as job:
        for number, _ in enumerate(commits(job), 1):
            if number % (count // 10) == 0:
                resident = psutil.Process(job.pid).memory_info().rss
                print(
                    f"{number}: driver {resident / 2**20:.0f} MiB, scratch {scratch_bytes() / 2**20:.1f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        Path("double.py").write_text(WORKLOAD)
        {"kills": kills, "cluster": cluster, "memory": memory}[sys.argv[1]](*map(int, sys.argv[2:]))
