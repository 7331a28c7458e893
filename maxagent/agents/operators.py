"""The mutations that a model makes for max_evol: an edit, a rewrite, and a crossover of structures."""

import contextlib
import random
import secrets
from collections.abc import Sequence
from pathlib import Path

from maxagent.agents import answers
from maxagent.agents.models import Consultant, Unavailable
from maxagent.agents.prompting import kernel_prompt
from maxagent.evolve import Mutation
from maxagent.evolve.breeding import Offspring
from maxagent.judge import Judge
from maxagent.runs import Call, Candidate, Store

_WEIGHTS = {"edit": 4.0, "rewrite": 2.0, "crossover": 1.5}
_RIVALS_SHOWN = {"edit": 1, "rewrite": 1, "crossover": 2}
_TRIES, _MOST_LESSONS = 2, 6


class ModelOperator:
    def __init__(self, kind: str, model: str, consultant: Consultant, judge: Judge, folder: Path) -> None:
        self.name, self.weight = _operator_name(kind, model), _WEIGHTS[kind]
        self._kind, self._model, self._consultant, self._judge, self._folder = kind, model, consultant, judge, folder

    def can_mutate(self, parent: Candidate, population: Sequence[Candidate]) -> bool:
        return self._consultant.is_available and (self._kind != "crossover" or bool(population))

    def absence(self) -> tuple[float, str | None]:
        return self._consultant.seconds_away, self._consultant.trouble

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        with Store(self._folder) as store:
            lessons = _lessons(store.candidates(self._consultant.run))
        values = {"kind": self._kind, "parent": parent, "rivals": population[: _RIVALS_SHOWN[self._kind]]}
        complaint = None
        for _ in range(_TRIES):
            prompt = kernel_prompt("mutate", self._judge, parent.result, lessons=lessons, complaint=complaint, **values)
            try:
                call = self._consultant.ask(f"{self._kind} {parent.id} {secrets.token_hex(4)}", prompt, self._model)
                return _mutation(call, parent)
            except Unavailable:
                break
            except answers.BadAnswer as error:
                self._consultant.note(call, complaint := str(error))
        return None


class SearchHelper:
    def __init__(self, consultant: Consultant, store: Store) -> None:
        self._consultant, self._store = consultant, store
        # A wrong key or name should show now, and not hours into the night.
        for model in consultant.models:
            with contextlib.suppress(Unavailable):
                consultant.ask(f"probe {model}", "Reply with OK.", model)

    def operators(self, judge: Judge) -> list[ModelOperator]:
        consultant, folder = self._consultant, self._store.folder
        return [ModelOperator(kind, one, consultant, judge, folder) for one in consultant.models for kind in _WEIGHTS]

    def earlier_children(self) -> list[Offspring]:
        children = []
        for call in self._store.calls.of(self._consultant.run):
            kind, *words = call.purpose.split()
            if kind in _WEIGHTS:
                with contextlib.suppress(answers.BadAnswer):
                    parent = self._store.candidate(words[0])
                    children.append(Offspring(parent, _operator_name(kind, call.model), _mutation(call, parent)))
        return children


def _operator_name(kind: str, model: str) -> str:
    return f"{kind} by {model}"


def _mutation(call: Call, parent: Candidate) -> Mutation:
    reply = answers.text_of(call)
    return Mutation(answers.kernel_in(reply, parent.source), answers.summary_of(reply))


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
        elif is_idea and (parent := timed.get(one.parent or "")) and parent.rank_key.kind == one.rank_key.kind:
            speedup = parent.rank_key.cost / one.rank_key.cost
            ideas.append(f"{one.note}: {speedup:.3g}× its parent's speed, before tuning")
    return [*list(failures.values())[-_MOST_LESSONS:], *ideas[-_MOST_LESSONS:]]
