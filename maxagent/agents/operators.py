"""The mutations that a model makes for max_evol: an edit, a rewrite, and a crossover of structures."""

import contextlib
import random
import secrets
from collections.abc import Sequence
from pathlib import Path

from maxagent.agents import answers
from maxagent.agents.models import LlmClient, ModelUnavailable
from maxagent.agents.prompting import kernel_prompt
from maxagent.evolve import Mutation
from maxagent.evolve.breeding import Offspring
from maxagent.judge import Judge
from maxagent.replies import BadAnswer, summary_of
from maxagent.runs import Call, Candidate, Store

_WEIGHTS = {"edit": 4.0, "rewrite": 2.0, "crossover": 1.5}
_RIVALS_SHOWN = {"edit": 1, "rewrite": 1, "crossover": 2}
_TRIES, _MOST_LESSONS = 2, 6


class ModelOperator:
    def __init__(self, kind: str, model: str, client: LlmClient, judge: Judge, folder: Path) -> None:
        self.name, self.weight = _operator_name(kind, model), _WEIGHTS[kind]
        self._kind, self._model, self._client, self._judge, self._folder = kind, model, client, judge, folder

    def can_mutate(self, parent: Candidate, population: Sequence[Candidate]) -> bool:
        return self._client.is_available and (self._kind != "crossover" or bool(population))

    def absence(self) -> tuple[float, str | None]:
        return self._client.seconds_away, self._client.trouble

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        with Store(self._folder) as store:
            lessons = _lessons(store.candidates(self._client.run))
        values = {"kind": self._kind, "parent": parent, "rivals": population[: _RIVALS_SHOWN[self._kind]]}
        complaint = None
        for _ in range(_TRIES):
            prompt = kernel_prompt("mutate", self._judge, parent.result, lessons=lessons, complaint=complaint, **values)
            try:
                call = self._client.ask(f"{self._kind} {parent.id} {secrets.token_hex(4)}", prompt, self._model)
                return _mutation(call, parent)
            except ModelUnavailable:
                break
            except BadAnswer as error:
                self._client.record_outcome(call, complaint := str(error))
        return None


class SearchHelper:
    def __init__(self, client: LlmClient, store: Store) -> None:
        self._client, self._store = client, store
        # A wrong key or name should show now, and not hours into the night.
        for model in client.models:
            with contextlib.suppress(ModelUnavailable):
                client.ask(f"probe {model}", "Reply with OK.", model)

    def operators(self, judge: Judge) -> list[ModelOperator]:
        client, folder = self._client, self._store.folder
        return [ModelOperator(kind, one, client, judge, folder) for one in client.models for kind in _WEIGHTS]

    def earlier_children(self) -> list[Offspring]:
        children = []
        for call in self._store.calls.of(self._client.run):
            kind, *words = call.purpose.split()
            if kind in _WEIGHTS:
                with contextlib.suppress(BadAnswer):
                    parent = self._store.candidate(words[0])
                    children.append(Offspring(parent, _operator_name(kind, call.model), _mutation(call, parent)))
        return children


def _operator_name(kind: str, model: str) -> str:
    return f"{kind} by {model}"


def _mutation(call: Call, parent: Candidate) -> Mutation:
    reply = answers.usable_text(call)
    return Mutation(answers.kernel_in(reply, parent.source), summary_of(reply))


def _lessons(candidates: Sequence[Candidate]) -> list[str]:
    """The latest failure of each kind, and what came of the models' latest ideas."""
    timed = {candidate.id: candidate for candidate in candidates if candidate.rank_key.cost}
    failures, ideas = {}, []
    for one in candidates:
        is_idea = " by " in one.operator
        if not one.is_correct:
            kind = one.result.get("diagnosis", {}).get("rule") or one.result["reason"][:30]
            lesson = f"{one.note or one.operator}: {one.result['verdict']}, {one.result['reason'][:240]}"
            failures[one.id if is_idea else kind] = lesson
        elif is_idea and (parent := timed.get(one.parent or "")) and parent.rank_key.tier == one.rank_key.tier:
            speedup = parent.rank_key.cost / one.rank_key.cost
            ideas.append(f"{one.note}: {speedup:.3g}× its parent's speed, before tuning")
    return [*list(failures.values())[-_MOST_LESSONS:], *ideas[-_MOST_LESSONS:]]
