"""When a search stops."""

import re
import time

from maxagent.errors import InputError

DEFAULT_EVALUATIONS = 40

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"


def parse_duration(text: str) -> float:
    """The seconds in a duration such as `8h`, `1h30m` or `45s`, or in a bare number."""
    compact = "".join(text.lower().split())
    if re.fullmatch(rf"(?:{_NUMBER}[dhms])+|{_NUMBER}", compact):
        return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(rf"({_NUMBER})([dhms]?)", compact))
    raise InputError(f"Cannot read the duration {text!r}. Give one such as 8h, 1h30m or 45s.")


class Budget:
    """The limits of a search. `evaluations` is the run's total, across resumes, and `seconds` count from now."""

    def __init__(self, evaluations: int | None, seconds: float | None, stagnation: int | None = None) -> None:
        if evaluations is not None and evaluations < 1:
            raise InputError(f"--evaluations is {evaluations}. Give at least 1, since the seed counts as one.")
        if seconds is not None and not seconds > 0:
            raise InputError("--time is zero. Give a duration such as 8h, 1h30m or 45s.")
        if stagnation is not None and stagnation < 1:
            raise InputError(f"--stagnation is {stagnation}. Give at least 1.")
        has_no_limit = evaluations is None and seconds is None and stagnation is None
        self.evaluations = DEFAULT_EVALUATIONS if has_no_limit else evaluations
        self.seconds = seconds
        self.stagnation = stagnation
        self._start = time.monotonic()

    def is_out_of_time(self, after_seconds: float = 0) -> bool:
        return self.seconds is not None and time.monotonic() + after_seconds - self._start >= self.seconds

    def reason_to_stop(self, started: int, since_improvement: int) -> str | None:
        """Why no other evaluation may start, if that is so. The first always may."""
        if self.evaluations is not None and started >= self.evaluations:
            return "the evaluations were used up"
        if started and self.is_out_of_time():
            return "the time was used up"
        if self.stagnation is not None and since_improvement >= self.stagnation:
            return f"the last {self.stagnation} evaluations gained less than 1%"
        return None
