"""A language model at work on one search. It makes three kinds of mutation: an edit, a rewrite, and a crossover."""

import contextlib
import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from maxagent.agents.answers import kernel_in, usable_text
from maxagent.agents.models import LlmClient, ModelUnavailable, Purpose
from maxagent.agents.prompting import kernel_prompt, short_verdict
from maxagent.evolve import Mutation, Offspring
from maxagent.judge import Judge
from maxagent.replies import BadAnswer, summary_of
from maxagent.runs import Call, Candidate, Store
from maxagent.runs.records import ModelAction, model_operator

_TRIES = 2
_MOST_LESSONS = 6  # Of failures, and again of ideas.


@dataclass(frozen=True)
class _MutationKind:
    """One thing to ask a model for. `prompts/mutate.md` has the words for each `name`."""

    name: ModelAction
    weight: float  # How much the search favours it at first.
    rivals_shown: int
    needs_a_rival: bool = False

    def operator_name(self, model: str) -> str:
        return model_operator(self.name, model)


_KINDS = (
    _MutationKind("edit", weight=4.0, rivals_shown=1),
    _MutationKind("rewrite", weight=2.0, rivals_shown=1),
    _MutationKind("crossover", weight=1.5, rivals_shown=2, needs_a_rival=True),
)


class LlmSearchSession:
    """What `maxagent.evolve.assistance.AssistantSession` describes, for a language model."""

    def __init__(self, client: LlmClient, store: Store) -> None:
        self._client = client
        self._store = store
        # A wrong key or name should show now, and not hours into the night.
        for model in client.models:
            with contextlib.suppress(ModelUnavailable):
                client.ask(Purpose("probe", model), "Reply with OK.", model)

    def operators(self, judge: Judge) -> list["LlmOperator"]:
        client, store_folder = self._client, self._store.folder
        return [LlmOperator(kind, model, client, judge, store_folder) for model in client.models for kind in _KINDS]

    def earlier_children(self) -> list[Offspring]:
        kinds: dict[str, _MutationKind] = {kind.name: kind for kind in _KINDS}
        children = []
        for call in self._store.calls.of(self._client.run):
            purpose = Purpose.of(call)
            if kind := kinds.get(purpose.topic):
                parent = self._store.candidate(purpose.candidate)
                with contextlib.suppress(BadAnswer):
                    children.append(Offspring(parent, kind.operator_name(call.model), _mutation_in(call, parent)))
        return children


class LlmOperator:
    """One kind of mutation by one model. `mutate` runs on a thread of its own, and so opens its own store."""

    def __init__(self, kind: _MutationKind, model: str, client: LlmClient, judge: Judge, store_folder: Path) -> None:
        self.name = kind.operator_name(model)
        self.weight = kind.weight
        self._kind = kind
        self._model = model
        self._client = client
        self._judge = judge
        self._store_folder = store_folder

    def can_mutate(self, parent: Candidate, population: Sequence[Candidate]) -> bool:
        lacks_a_rival = self._kind.needs_a_rival and not population
        return self._client.is_available and not lacks_a_rival

    def absence(self) -> tuple[float, str | None]:
        return self._client.seconds_away, self._client.trouble

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        with Store(self._store_folder) as store:
            candidates = [candidate.as_presumed() for candidate in store.each_candidate(self._client.run)]
        lessons = [*_failures(candidates)[-_MOST_LESSONS:], *_ideas(candidates)[-_MOST_LESSONS:]]
        complaint = None
        for _ in range(_TRIES):
            prompt = kernel_prompt(
                "mutate",
                self._judge,
                parent.result,
                kind=self._kind.name,
                parent=parent,
                rivals=population[: self._kind.rivals_shown],
                lessons=lessons,
                complaint=complaint,
            )
            # The random part makes it a new question each time, which no stored answer meets.
            purpose = Purpose(self._kind.name, secrets.token_hex(4), parent.id)
            try:
                call = self._client.ask(purpose, prompt, self._model)
            except ModelUnavailable:
                return None
            try:
                return _mutation_in(call, parent)
            except BadAnswer as error:
                complaint = str(error)
                self._client.record_outcome(call, complaint)
        return None


def _mutation_in(call: Call, parent: Candidate) -> Mutation:
    reply = usable_text(call)
    return Mutation(kernel_in(reply, parent.source), summary_of(reply))


def _failures(candidates: Sequence[Candidate]) -> list[str]:
    """A line for each of the models' failures, and for the latest of each kind among the rules' failures."""
    lines = {}
    for candidate in candidates:
        if not candidate.is_correct:
            result = candidate.result
            diagnosis = result.get("diagnosis", {})
            kind = diagnosis.get("rule") or f"{result['verdict']} {diagnosis.get('stage')}"
            key = candidate.id if candidate.model else kind
            lines[key] = f"{candidate.note or candidate.operator}: {short_verdict(result, ', ')}"
    return list(lines.values())


def _ideas(candidates: Sequence[Candidate]) -> list[str]:
    """A line on the gain of each correct kernel by a model, where its time can be compared with its parent's."""
    timed = {candidate.id: candidate for candidate in candidates if candidate.rank_key.cost}
    lines = []
    for candidate in candidates:
        parent = timed.get(candidate.parent or "")
        if candidate.is_correct and candidate.model and parent and parent.rank_key.tier == candidate.rank_key.tier:
            speedup = parent.rank_key.cost / candidate.rank_key.cost
            lines.append(f"{candidate.note}: {speedup:.3g}× its parent's speed, before tuning")
    return lines
