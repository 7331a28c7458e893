"""A cache for inference, whose questions may depend on their own answers."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.kinds import UNKNOWN, Kind

_MAX_DEPTH = 120  # How many questions may wait on one another. Past that, the answer is "unknown".


class _Provisional(NamedTuple):
    """An answer that took the answer to a question which was still open, at `depth`, as unknown."""

    kind: Kind
    depth: int


class RecursiveCache:
    """Remembers the answers to questions that form cycles, as the kind of `x` does in `x = x + 1`.

    A question that is asked while it is being answered gets "unknown". Answers that relied on that are provisional:
    they are dropped once the open question has its answer, and are worked out anew when they are next needed.
    """

    def __init__(self) -> None:
        self._final: dict[Hashable, Kind] = {}
        self._open: dict[Hashable, int] = {}  # The questions that are being answered, with their depths.
        self._provisional: dict[Hashable, _Provisional] = {}
        self._relied_on = _MAX_DEPTH  # The depth of the outermost open question that the current answer relied on.
        self._cycles_met = 0

    def get(self, question: Hashable, compute: Callable[[], Kind]) -> Kind:
        """Return the answer to `question`, calling `compute` if it is not yet known."""
        if (answer := self._final.get(question)) is not None:
            return answer
        if question in self._open or question in self._provisional:
            answer, depth = self._provisional.get(question) or _Provisional(UNKNOWN, self._open[question])
            self._relied_on = min(self._relied_on, depth)
            self._cycles_met += 1
            return answer
        return self._answer(question, compute) if len(self._open) < _MAX_DEPTH else UNKNOWN

    def _answer(self, question: Hashable, compute: Callable[[], Kind]) -> Kind:
        """Work out a new answer, and store it as provisional if it relied on a question further out."""
        depth, relied_on_outside, provisional_before = len(self._open), self._relied_on, len(self._provisional)
        self._open[question], self._relied_on = depth, _MAX_DEPTH
        try:
            answer = compute()
        finally:
            del self._open[question]
        if self._relied_on < depth:
            self._provisional[question] = _Provisional(answer, self._relied_on)
            self._relied_on = min(relied_on_outside, self._relied_on)
            return answer
        while len(self._provisional) > provisional_before:
            self._provisional.popitem()
        self._final[question], self._relied_on = answer, relied_on_outside
        return answer

    def either(self, options: Iterable[Callable[[], Kind]]) -> Kind:
        """Return the union of the options, leaving out any that is unknown only because it leads into a cycle."""
        found = []
        for option in options:
            cycles_before = self._cycles_met
            kind = option()
            if kind or cycles_before == self._cycles_met:
                found.append(kind)
        return kinds.either(found)
