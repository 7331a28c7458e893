"""The built-in operators, which make a child from a parent kernel.

To add one, write a class that follows `Operator`: in `knobs.py` if it only sets knobs, or in `rewrites.py` if it edits
the code. Then append it to that file's tuple, `KNOB_OPERATORS` or `REWRITES`. A search learns how often to use it.
"""

from maxagent.evolve.mutations.base import Mutation, Operator
from maxagent.evolve.mutations.knobs import KNOB_OPERATORS
from maxagent.evolve.mutations.rewrites import REWRITES
from maxagent.evolve.mutations.tune import Tune

__all__ = ["KNOB_OPERATORS", "Mutation", "Operator", "Tune", "built_in_operators"]


def built_in_operators(target: str) -> list[Operator]:
    """The operators of a search for `target`, apart from `Tune`, which each `Breeder` makes for its own population."""
    if target == "cpu":  # The rewrites are about VMEM and its pipeline, which a CPU lacks.
        return [*KNOB_OPERATORS]
    return [*KNOB_OPERATORS, *REWRITES]
