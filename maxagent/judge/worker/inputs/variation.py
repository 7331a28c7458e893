"""The settings and the random numbers for one way of varying integer inputs and masks."""

import enum

import numpy as np


class Caution(enum.IntEnum):
    """How near the drawn values new ones stay. It is raised for as long as the reference is undefined on them."""

    BOLD = 0  # Sequences and groups may be empty, and some values may go unused.
    NO_EMPTIES = 1  # Every sequence has an element, and every value stays in use.
    MILD = 2  # Sequences stay fairly long, and indices stay as they were drawn.


class Variation:
    """One way to vary an input. `number` chooses among the patterns, so that different variants get different ones."""

    def __init__(self, number: int, caution: Caution, secret: int) -> None:
        self.number = number
        self.caution = caution
        self.generator = np.random.default_rng([secret, number])

    @property
    def is_bold(self) -> bool:
        return self.caution is Caution.BOLD

    def shortest_length(self, longest: int) -> int:
        """Return how short a sequence may become."""
        return {Caution.BOLD: 0, Caution.NO_EMPTIES: 1, Caution.MILD: longest // 8 + 1}[self.caution]

    def spread_over(self, low: int, high: int, count: int) -> np.ndarray:
        """Return `count` values from `low` to `high`: edge cases first, and then random ones that tend to be small."""
        block = 2 ** max(high // 2, 1).bit_length() // 2  # The largest power of two up to half of `high`.
        ragged = high // 3 | 1
        edge_cases = [low, ragged, high, low + 1, block, high - 1, block + 1, low + 6]
        # With few values, each pattern starts at other edge cases.
        rotated = np.roll(edge_cases, -self.number * min(count, 3))
        random_values = low + (high - low) * self.generator.random(count) ** 2
        return np.clip([*rotated, *random_values.astype(int)][:count], low, high)
