"""What a call to a model is for."""

from dataclasses import dataclass
from typing import Literal, cast

from maxagent.runs import Call
from maxagent.runs.records import ModelAction

Topic = Literal["probe", "reference", "plan", "explain", "examples", "repair"] | ModelAction

_ABOUT_A_CANDIDATE: tuple[Topic, ...] = ("edit", "rewrite", "crossover", "explain")


@dataclass(frozen=True)
class Purpose:
    """Identifies a question. `details` only tell it from others on its topic, and nothing reads them.

    The store keeps it as the words that `str` gives. Stored answers are found by those, so they must not change.
    """

    topic: Topic
    details: str
    candidate: str = ""  # The id of the one that is to be changed or explained.

    def __str__(self) -> str:
        return " ".join(filter(None, (self.topic, self.candidate, self.details)))

    @classmethod
    def of(cls, call: Call) -> "Purpose":
        """That of a stored call."""
        first_word, _, details = call.purpose.partition(" ")
        topic, candidate = cast(Topic, first_word), ""
        if topic in _ABOUT_A_CANDIDATE:
            candidate, _, details = details.partition(" ")
        return cls(topic, details, candidate)
