"""Remembering what inference has worked out."""

from collections.abc import Callable, Hashable, Iterable

from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.kinds import UNKNOWN, Kind

_DEEPEST = 120  # Questions that wait on one another. Past that, the answer is "unknown".


class Answers:
    """A cache for questions that depend on one another in circles, as the kind of `x` does in `x = x + 1`."""

    def __init__(self) -> None:
        self._final: dict[Hashable, Kind] = {}
        self._open: dict[Hashable, int] = {}  # By depth.
        # Answers that took an open question's as unknown, with its depth. They are dropped once it has an answer.
        self._provisional: dict[Hashable, tuple[Kind, int]] = {}
        self._shallowest = _DEEPEST
        self._circles = 0

    def get(self, question: Hashable, work_out: Callable[[], Kind]) -> Kind:
        if (answer := self._final.get(question)) is not None:
            return answer
        if question in self._open or question in self._provisional:
            answer, depth = self._provisional.get(question) or (UNKNOWN, self._open[question])
            self._shallowest = min(self._shallowest, depth)
            self._circles += 1
            return answer
        depth, outer = len(self._open), self._shallowest
        if depth >= _DEEPEST:
            return UNKNOWN
        self._open[question], self._shallowest, earlier = depth, _DEEPEST, len(self._provisional)
        try:
            answer = work_out()
        finally:
            del self._open[question]
        if self._shallowest < depth:
            self._provisional[question] = answer, self._shallowest
            self._shallowest = min(outer, self._shallowest)
            return answer
        while len(self._provisional) > earlier:
            self._provisional.popitem()
        self._final[question], self._shallowest = answer, outer
        return answer

    def either(self, options: Iterable[Callable[[], Kind]]) -> Kind:
        """An option that is unknown only because it leads back to the question itself adds nothing."""
        found = []
        for option in options:
            circles = self._circles
            if (kind := option()) or circles == self._circles:
                found.append(kind)
        return kinds.either(found)
