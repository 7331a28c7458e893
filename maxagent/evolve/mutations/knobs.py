"""Operators that give a kernel's knobs other values."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from maxagent.evolve.mutations.base import Mutation, Operator
from maxagent.evolve.population import knobs_of
from maxagent.kernels.knobs import Knob, write_knobs
from maxagent.runs import Candidate

_CROSSOVER_PARTNERS = 5


class Step:
    """Move one knob to a neighbouring value."""

    name = "step"
    weight = 1.5

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        knobs = knobs_of(parent)
        if not knobs:
            return None
        knob = rng.choice(knobs)
        return retuned(parent, {knob.name: moved(knob, rng.choice((-1, 1)))})


class Stride:
    """Move every knob the same way. Block sizes often pay only when they grow together."""

    name = "stride"
    weight = 1.5

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        distance = rng.choice((-1, 1, 1, 2))
        return retuned(parent, {knob.name: moved(knob, distance) for knob in knobs_of(parent)})


class Trade:
    """Move one knob up and another down, which slides along a memory limit."""

    name = "trade"
    weight = 1.0

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        knobs = knobs_of(parent)
        if len(knobs) < 2:
            return None
        raised, lowered = rng.sample(knobs, 2)
        return retuned(parent, {raised.name: moved(raised, 1), lowered.name: moved(lowered, -1)})


class Crossover:
    """Take about half of the knobs from another good candidate."""

    name = "crossover"
    weight = 0.5

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        partner = rng.choice(population[:_CROSSOVER_PARTNERS])
        own_choices = {knob.name: knob.choices for knob in knobs_of(parent)}
        usable = [knob for knob in knobs_of(partner) if knob.value in own_choices.get(knob.name, ())]
        return retuned(parent, {knob.name: knob.value for knob in usable if rng.random() < 0.5})


class Jump:
    """Draw every knob afresh, to leave a local optimum."""

    name = "jump"
    weight = 0.3

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        return retuned(parent, {knob.name: rng.choice(knob.choices) for knob in knobs_of(parent)})


KNOB_OPERATORS: tuple[Operator, ...] = (Step(), Stride(), Trade(), Crossover(), Jump())


def retuned(parent: Candidate, values: Mapping[str, Any]) -> Mutation | None:
    """The parent with the knobs that `values` names set to those values, or None if that changes nothing."""
    changed = [knob for knob in knobs_of(parent) if values.get(knob.name, knob.value) != knob.value]
    if not changed:
        return None
    source = write_knobs(parent.source, {knob.name: values[knob.name] for knob in changed})
    return Mutation(source, ", ".join(f"{knob.name} {knob.value!r} → {values[knob.name]!r}" for knob in changed))


def moved(knob: Knob, distance: int) -> Any:
    """The choice that lies `distance` places from the knob's value, or the last one in that direction."""
    return knob.choices[min(max(knob.position + distance, 0), len(knob.choices) - 1)]
