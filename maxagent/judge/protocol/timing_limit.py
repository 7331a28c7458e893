"""For how long a measurement may go on while its speed-up is still uncertain."""

import contextlib
import math
import os

from maxagent.errors import InputError
from maxagent.judge.emitted.paired_timing import DEFAULT_SECONDS

TIMING_VARIABLE = "MAXAGENT_TIMING_SECONDS"


def timing_seconds() -> float:
    """The limit that the environment sets, or else the default. Raises `InputError` for a bad one."""
    text = os.environ.get(TIMING_VARIABLE) or str(DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{TIMING_VARIABLE} is {text!r}. Give a positive number of seconds, or unset it.")
