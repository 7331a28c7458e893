"""The values that a search may give a knob: those that the user lists with `--knob`, or else some by rule."""

import ast
from collections.abc import Collection, Sequence
from typing import Any

from maxagent.errors import InputError

_LANES = 128
_MOST_GROWTH = 16
_MOST_GROWTH_OF_A_COUNT = 8  # For a value under `_LANES`, such as the rows of a batch or the pages of a step.
_MOST_DIVISORS = 4

NamedKnobs = dict[str, list[Any] | None]  # By the name in lower case. None leaves the choices to the rule.


def parse_knobs(options: Sequence[str]) -> NamedKnobs:
    """Read options such as `block_q=128,256`, or a name alone."""
    knobs: NamedKnobs = {}
    for option in options:
        name, has_values, listed = (part.strip() for part in option.partition("="))
        try:
            values = ast.literal_eval(f"[{listed}]")
        except (SyntaxError, ValueError, TypeError):
            values = None
        are_plain = isinstance(values, list) and all(isinstance(value, int | str | None) for value in values)
        if not name.isidentifier() or not are_plain or (has_values and not values):
            raise InputError(
                f"Cannot read --knob {option!r}. Give a name and its values, as in block_q=128,256. "
                "The parts of a tuple have their own names, such as tiling_0."
            )
        knobs[name.lower()] = values or None
    return knobs


def choices_for(value: Any, lengths: Collection[int]) -> list[Any]:
    """Choices around a default, for inputs whose axes have these `lengths`."""
    if isinstance(value, bool):
        return [False, True]
    if not isinstance(value, int) or value < 1:
        return [value]
    least = max(1, min(value // 2, max(value // 4, _LANES)))
    growth = _MOST_GROWTH if value >= _LANES else _MOST_GROWTH_OF_A_COUNT
    most = max(value, min(growth * value, max(lengths, default=value)))
    powers = {1 << shift for shift in range(most.bit_length()) if 1 << shift >= least}
    # An axis such as 1,536 is divided by blocks that are no power of two.
    divisors = {size for size in range(_LANES, most + 1, _LANES) for length in lengths if length % size == 0}
    largest = sorted(size for size in divisors - powers if size >= least)[-_MOST_DIVISORS:]
    return sorted({value, *powers, *largest})
