"""Time `maxagent --help`: python evals/common/start_up.py"""

import statistics
import subprocess
import sys
import timeit
from pathlib import Path

if __name__ == "__main__":
    command = [Path(sys.executable).with_name("maxagent"), "--help"]
    seconds = timeit.repeat(lambda: subprocess.run(command, capture_output=True, check=True), number=1, repeat=21)
    print(f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
