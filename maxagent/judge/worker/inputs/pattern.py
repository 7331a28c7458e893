"""One way to vary integer inputs and masks."""

import numpy as np

CAUTIONS = range(3)


class Pattern:
    """`number` chooses among the ways. `caution` rises while the reference is undefined on the result."""

    def __init__(self, number: int, caution: int, secret: int) -> None:
        self.number, self.caution = number, caution
        self.generator = np.random.default_rng([secret, number])

    def shortest(self, longest: int) -> int:
        """As caution rises, a sequence may be empty, may have one element, or stays fairly long."""
        return (0, 1, longest // 8 + 1)[self.caution]

    def spread_over(self, low: int, high: int, count: int) -> np.ndarray:
        """Both ends, then short and ragged values, and those at and just past the end of a block."""
        block = 2 ** max(high // 2, 1).bit_length() // 2
        chosen = [low, high // 3 | 1, high, low + 1, block, high - 1, block + 1, low + 6]
        rest = low + (high - low) * self.generator.random(count) ** 2
        return np.clip([*np.roll(chosen, -self.number * min(count, 3)), *rest.astype(int)][:count], low, high)
