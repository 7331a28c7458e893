"""Time the rewriter alone, on copies of a folder's Python files.

python evals/migration/rewriting_speed.py FOLDER LINES
"""

import itertools
import resource
import sys
import time
from pathlib import Path

from maxagent.migration.rewrite import rewrite_project

if __name__ == "__main__":
    sources, lines = {}, 0
    for index, file in enumerate(itertools.cycle(sorted(Path(sys.argv[1]).rglob("*.py")))):
        if lines >= int(sys.argv[2]):
            break
        sources[f"file_{index}.py"] = text = file.read_text(encoding="utf-8")
        lines += len(text.splitlines())
    start = time.process_time()
    rewritten = rewrite_project(sources, {})
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{lines} lines: {seconds:.0f} CPU-seconds, {peak:.2f} GB at the peak, {len(rewritten.failures)} files failed"
    )
