"""Reading JAXBench's files as workloads and kernels."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from maxagent.kernels.workload import Workload

WORKLOADS = Path(__file__).with_name("workloads")

ROUNDED = """
_unrounded = workload
workload = lambda *inputs: _unrounded(*inputs[:{}]).astype(inputs[0].dtype)
"""
# These do not quite compute their baselines. Two return float32, and one has other arguments and skips the scale.
ADAPTERS = {
    "3p_MLA_Attention": ROUNDED.format(7),
    "11p_Megablox_GMM": ROUNDED.format(3),
    "6p_Paged_Attention": """
_paged = workload
def workload(q, k_pages, v_pages, lengths, page_indices, cu_q_lens):
    q = q[cu_q_lens[:-1]] * q.shape[-1] ** -0.5
    return _paged(q, k_pages.transpose(2, 0, 1, 3), v_pages.transpose(2, 0, 1, 3), lengths, page_indices)
""",
}


def at_commit(checkout: Path, commit: str, path: str) -> str:
    command = ["git", "-C", str(checkout), "show", f"{commit}:{path}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def for_this_jax(source: str) -> str:
    futures = re.findall(r"^from __future__ .*\n", source, re.MULTILINE)
    rest = re.sub(r"^from __future__ .*\n", "", source, flags=re.MULTILINE)
    return "".join(futures) + (WORKLOADS / "older_jax.py").read_text() + rest


def tuned_kernels(checkout: Path) -> Iterator[tuple[Workload, str]]:
    """Yield each baseline that has a tuned kernel, with that kernel's source, adapted to compute the same."""
    for file in sorted(checkout.glob("JAXBench/benchmark/*/optimized.py")):
        name = file.parent.name
        workload = Workload(name, file.with_name("baseline.py").read_text())
        yield workload, for_this_jax(file.read_text()) + ADAPTERS.get(name, "")
