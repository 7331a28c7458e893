"""The operator that sets all knobs at once, by what the search has seen so far."""

import random
from collections.abc import Callable, Sequence

from maxagent.evolve.mutations.base import Mutation
from maxagent.evolve.mutations.knobs import retuned
from maxagent.evolve.mutations.surrogate import promising_settings
from maxagent.evolve.population import Member, Population, knobs_of
from maxagent.runs import Candidate


class Tune:
    """Set the knobs to what a model of the times of the parent's family finds most promising."""

    name = "tune"
    weight = 6.0

    def __init__(self, population: Population, is_new: Callable[[str], bool]) -> None:
        self._population = population
        self._is_new = is_new

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        knobs = knobs_of(parent)
        if not knobs:
            return None
        family = self._population.families[Member.of(parent).family]
        for setting in promising_settings(knobs, family, rng):
            child = retuned(parent, {knob.name: value for knob, value in zip(knobs, setting, strict=True)})
            if child and self._is_new(child.source):
                return child
        return None
