"""Reading JAXBench's files as workloads and kernels."""

import re
import subprocess
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads")


def at_commit(checkout: Path, commit: str, path: str) -> str:
    command = ["git", "-C", str(checkout), "show", f"{commit}:{path}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def for_this_jax(source: str) -> str:
    futures = re.findall(r"^from __future__ .*\n", source, re.MULTILINE)
    rest = re.sub(r"^from __future__ .*\n", "", source, flags=re.MULTILINE)
    return "".join(futures) + (WORKLOADS / "older_jax.py").read_text() + rest
