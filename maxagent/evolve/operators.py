"""The mutation protocol, and the operators that turn knobs."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from maxagent.evolve.population import knobs_in
from maxagent.kernels.knobs import Knob, write_knobs
from maxagent.runs import Candidate


@dataclass(frozen=True)
class Mutation:
    """A whole kernel file, and a few words on how it differs from its parent."""

    source: str
    note: str


class Operator(Protocol):
    """Makes a child from `parent`, or None if it has nothing to offer. `population` holds good relatives, best first.

    A candidate's `result` holds its diagnosis. `weight` is the bandit's first guess: 1 is like the simplest operators.
    """

    name: str
    weight: float

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None: ...


class Step:
    """Move one knob to a neighbouring value."""

    name, weight = "step", 1.5

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        knobs = knobs_of(parent)
        chosen = rng.sample(knobs, min(1, len(knobs)))
        return retuned(parent, {knob.name: _moved(knob, rng.choice((-1, 1))) for knob in chosen})


class Stride:
    """Move every knob the same way. Block sizes often pay only when they grow together."""

    name, weight = "stride", 1.5

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        distance = rng.choice((-1, 1, 1, 2))
        return retuned(parent, {knob.name: _moved(knob, distance) for knob in knobs_of(parent)})


class Trade:
    """Move one knob up and another down, which slides along a memory limit."""

    name, weight = "trade", 1.0

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        knobs = knobs_of(parent)
        if len(knobs) < 2:
            return None
        raised, lowered = rng.sample(knobs, 2)
        return retuned(parent, {raised.name: _moved(raised, 1), lowered.name: _moved(lowered, -1)})


class Crossover:
    """Take some knobs from another good candidate."""

    name, weight = "crossover", 0.5

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        other, own = rng.choice(population[:5]), {knob.name: knob.choices for knob in knobs_of(parent)}
        return retuned(
            parent,
            {
                knob.name: knob.value
                for knob in knobs_of(other)
                if knob.value in own.get(knob.name, ()) and rng.random() < 0.5
            },
        )


class Jump:
    """Draw every knob afresh, to leave a local optimum."""

    name, weight = "jump", 0.3

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        return retuned(parent, {knob.name: rng.choice(knob.choices) for knob in knobs_of(parent)})


KNOB_OPERATORS: tuple[Operator, ...] = (Step(), Stride(), Trade(), Crossover(), Jump())


def knobs_of(candidate: Candidate) -> list[Knob]:
    return knobs_in(candidate.source)


def retuned(parent: Candidate, values: Mapping[str, Any]) -> Mutation | None:
    changed = [knob for knob in knobs_of(parent) if values.get(knob.name, knob.value) != knob.value]
    if not changed:
        return None
    source = write_knobs(parent.source, {knob.name: values[knob.name] for knob in changed})
    return Mutation(source, ", ".join(f"{knob.name} {knob.value!r} → {values[knob.name]!r}" for knob in changed))


def _moved(knob: Knob, distance: int) -> Any:
    return knob.choices[min(max(knob.position + distance, 0), len(knob.choices) - 1)]
