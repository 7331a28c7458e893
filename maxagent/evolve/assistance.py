"""The protocols by which a language model takes part in a search. `maxagent.agents` implements them."""

from collections.abc import Sequence
from typing import Protocol

from maxagent.evolve.breeding import Offspring
from maxagent.evolve.mutations import Operator
from maxagent.judge import Judge
from maxagent.progress import Listener
from maxagent.runs import Candidate, Run, Store
from maxagent.runs.settings import StoredLlm


class SlowOperator(Operator, Protocol):
    """An operator that takes long to answer, so that its `mutate` runs on a thread beside the evaluations."""

    def can_mutate(self, parent: Candidate, population: Sequence[Candidate]) -> bool:
        """Whether it is worth calling `mutate` with these. This must be quick."""

    def absence(self) -> tuple[float, str | None]:
        """For how many seconds it cannot work, and why. While it can, that is 0."""


class AssistantSession(Protocol):
    """An assistant at work on one run."""

    def operators(self, judge: Judge) -> Sequence[SlowOperator]:
        """The operators that it adds to the search."""

    def earlier_children(self) -> Sequence[Offspring]:
        """All the children that it has bred in this run. A kill may have kept some from being judged."""


class Assistant(Protocol):
    """A source of slow operators, such as `maxagent.Llm`."""

    def to_json(self) -> StoredLlm:
        """Its settings, which are stored with the run."""

    def join(self, store: Store, run: Run, on_progress: Listener) -> AssistantSession:
        """Begin or resume work on a run."""
