"""Comparing how the two sides initialise their weights. Loading PyTorch's would hide a wrong initialiser."""

import math
from collections.abc import Mapping

from maxagent.migration.protocol.cases import Case, WeightStatistics

_SMALLEST_SAMPLE = 64
_STANDARD_ERRORS = 7
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-3, 1e-7


def fresh_weight_problem(case: Case, in_jax: Mapping[str, WeightStatistics]) -> str | None:
    """A sentence on the first weight that JAX draws from another distribution than PyTorch, if there is one."""
    # A part that JAX built alone has missed whatever its parents' constructors do to its weights.
    before_its_parents = case.construction.statistics if case.construction else {}
    for key, expected in case.fresh_statistics.items():
        if key not in in_jax:
            continue
        actual = in_jax[key]
        acceptable = expected, before_its_parents.get(key, expected)
        if not any(_could_be_drawn_alike(statistics, actual) for statistics in acceptable):
            return (
                f"a fresh {key} has mean {actual.mean:.3g} and deviation {actual.deviation:.3g}, "
                f"and in PyTorch {expected.mean:.3g} and {expected.deviation:.3g}"
            )
    return None


def _could_be_drawn_alike(expected: WeightStatistics, actual: WeightStatistics) -> bool:
    is_constant = expected.deviation == 0 and expected.size > 1
    is_telling = math.isfinite(expected.mean) and (expected.size >= _SMALLEST_SAMPLE or is_constant)
    if not is_telling:
        return True
    allowed = _RELATIVE_ROUNDING * (abs(expected.mean) + expected.deviation) + _ABSOLUTE_ROUNDING
    if expected.deviation > 0:
        allowed += _STANDARD_ERRORS * max(expected.deviation, actual.deviation) * math.sqrt(2 / expected.size)
    return abs(expected.mean - actual.mean) <= allowed and abs(expected.deviation - actual.deviation) <= allowed
