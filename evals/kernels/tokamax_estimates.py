"""Set the estimates from jaxprs beside tokamax's held-out timings, and see that its kernels pass our rules.

    PYTHONPATH=TOKAMAX python evals/kernels/tokamax_estimates.py TOKAMAX [--most 40] [--only PATTERN]

`tpu_timings.py` describes TOKAMAX. It needs Python 3.12 or newer, and `pip install qwix immutabledict jaxtyping
einshape tensorboardx tqdm`. Its code runs unconfined in this process, since a child would import it anew for each row.
"""

import argparse
import re
from pathlib import Path

from tpu_timings import Row, described, print_errors, tokamax_rows

from maxagent.judge.protocol.requests import AssessRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.entries.on_tpu import assess_lowered


def estimate(row: Row) -> None:
    with described(row) as (task, platform):
        try:
            assessment = assess_lowered(AssessRequest(task, platform, task.reference_program))
        except Rejected as rejected:
            print(row, f"refused: {rejected.reason}", flush=True)
            return
    row.estimate_ms = 1e3 * assessment.seconds
    print(row, *assessment.blind_spots, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("tokamax", type=Path)
    parser.add_argument("--most", type=int, default=40, help="records of each operation on each chip")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    held_out = (row for row in tokamax_rows(options.tokamax, options.most) if not row.is_fitted)
    rows = [row for row in held_out if re.search(options.only, row.name)]
    for row in rows:
        estimate(row)
    print_errors(rows, by_family=True)


if __name__ == "__main__":
    main()
