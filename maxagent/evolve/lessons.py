"""What earlier searches for the same chip found best, which a new search tries first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.evolve.mutations import Mutation
from maxagent.evolve.mutations.knobs import retuned
from maxagent.evolve.population import knobs_of
from maxagent.kernels.knobs import Knob
from maxagent.runs import Candidate, SearchRun, Store

_LESSONS_PER_FAMILY = 2  # Each costs an evaluation, even if it is of no use.
_MOST_RUNS = 100


@dataclass(frozen=True)
class Lesson:
    """The values of the knobs of an earlier search's winner, whose id is `winner`."""

    winner: str
    values: Mapping[str, Any]


def lessons_for(store: Store, run: SearchRun) -> list[Lesson]:
    """The lessons of earlier searches for the run's target: those of the same workload first, and then the newest."""
    searches = [search for search in store.search_runs() if search.target == run.target]
    # A command that is given again must repeat its search, so it learns only what it learnt the first time.
    command = _command_of(store.search_run(run.id))  # As stored, since JSON turns tuples into lists.
    first_time = max(place for place, search in enumerate(searches) if _command_of(search) == command)
    earlier = sorted(searches[first_time + 1 :], key=lambda search: search.subject != run.subject)
    winners = filter(None, map(store.best_candidate, earlier[:_MOST_RUNS]))
    return [Lesson(winner.id, {knob.name: knob.value for knob in knobs_of(winner)}) for winner in winners]


def apply_lessons(lessons: Sequence[Lesson], parent: Candidate) -> list[Mutation]:
    """The parent with the values of the first few lessons that come from kernels with the same knobs."""
    knobs = knobs_of(parent)
    names = {knob.name for knob in knobs}
    settings: list[dict[str, Any]] = []
    children = []
    for lesson in lessons:
        if lesson.values.keys() != names or len(settings) == _LESSONS_PER_FAMILY:
            continue
        setting = {knob.name: _nearest_choice(knob, lesson.values[knob.name]) for knob in knobs}
        if setting not in settings:
            settings.append(setting)
            if child := retuned(parent, setting):
                children.append(Mutation(child.source, f"as in {lesson.winner}: {child.note}"))
    return children


def _command_of(run: SearchRun) -> dict[str, Any]:
    return {name: value for name, value in run.settings.items() if name != "job"}


def _nearest_choice(knob: Knob, wanted: Any) -> Any:
    """A kernel for another shape may offer other sizes."""
    if wanted in knob.choices:
        return knob.choices[knob.choices.index(wanted)]
    if knob.is_numeric and type(wanted) in (int, float) and min(wanted, *knob.choices) > 0:
        return min(knob.choices, key=lambda choice: abs(math.log(choice / wanted)))
    return knob.value
