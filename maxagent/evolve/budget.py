"""When a search stops."""

import re
import time

from maxagent.errors import InputError

DEFAULT_EVALUATIONS = 40

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"


def parse_duration(text: str) -> float:
    """Seconds, from `8h`, `1h30m`, `45s` or a bare number of seconds."""
    compact = "".join(text.lower().split())
    if re.fullmatch(rf"(?:{_NUMBER}[dhms])+|{_NUMBER}", compact):
        return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(rf"({_NUMBER})([dhms]?)", compact))
    raise InputError(f"Cannot read --time {text!r}. Give a duration such as 8h, 1h30m or 45s.")


class Budget:
    """`evaluations` is the run's total, across resumes. The time counts from now."""

    def __init__(self, evaluations: int | None, seconds: float | None) -> None:
        if evaluations is not None and evaluations < 1:
            raise InputError(f"--evaluations is {evaluations}. Give at least 1, since the seed counts as one.")
        if seconds is not None and seconds <= 0:
            raise InputError("--time is zero. Give a duration such as 8h, 1h30m or 45s.")
        self.evaluations = DEFAULT_EVALUATIONS if evaluations is None and seconds is None else evaluations
        self.seconds = seconds
        self._start = time.monotonic()

    @property
    def out_of_time(self) -> bool:
        return self.seconds is not None and time.monotonic() - self._start >= self.seconds

    def allowance(self, done: int, wanted: int) -> int:
        """How many of `wanted` more evaluations may start."""
        if self.out_of_time:
            return 0
        return wanted if self.evaluations is None else max(0, min(wanted, self.evaluations - done))
