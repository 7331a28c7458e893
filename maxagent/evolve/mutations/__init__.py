"""The built-in operators, which make a child from a parent kernel.

To add one, write a class that follows `Operator`: in `knobs.py` if it only sets knobs, or in `rewrites.py` if it edits
the code. Then append it to that file's tuple, `KNOB_OPERATORS` or `REWRITES`. A search learns how often to use it.
"""

from maxagent.evolve.mutations.base import Mutation, Operator
from maxagent.evolve.mutations.knobs import KNOB_OPERATORS
from maxagent.evolve.mutations.rewrites import REWRITES
from maxagent.evolve.mutations.tune import Tune
from maxagent.judge import Target

__all__ = ["KNOB_OPERATORS", "REWRITES", "Mutation", "Operator", "Tune", "rewrites_for"]


def rewrites_for(target: Target) -> tuple[Operator, ...]:
    """The rewrites that can pay on a target. They are all about VMEM and its pipeline."""
    return REWRITES if target.has_vmem else ()
