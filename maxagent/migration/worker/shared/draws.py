"""Random numbers that are the same under both frameworks, to stand in for each one's own."""

import math
import random
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.labels import ResultLabel

Distribution = Literal["normal", "uniform", "exponential"]

_MOST_NOTED_DRAWS = 256
_NOTED_PROBABILITIES = 4096


def fixed_draw(distribution: Distribution, shape: Iterable[int], number: int = 0) -> np.ndarray:
    """A draw for a trial. Each is the start of one sequence, so neither their order nor any padding matters."""
    generator = np.random.default_rng([len(distribution), number])  # The three names differ in length.
    draw = generator.random if distribution == "uniform" else getattr(generator, f"standard_{distribution}")
    return np.asarray(draw(tuple(shape)), np.float32)


class TrialDraws:
    """The draws of one call. A categorical one is the largest of each weight over an exponential draw.

    A function may sample in a loop, so with `counts` each draw of one distribution and size gives new numbers.
    """

    def __init__(self, *, of_function: bool = False, counts: bool = False) -> None:
        self.counts, self.of_function = counts, of_function
        self.probabilities: dict[ResultLabel, np.ndarray] = {}  # Those of the counted categorical draws.
        self._made: Counter[tuple[Distribution, int]] = Counter()

    def draw(self, distribution: Distribution, shape: Iterable[int]) -> np.ndarray:
        shape = tuple(shape)
        kind = distribution, math.prod(shape)
        number = self._made[kind]
        self._made[kind] += self.counts
        return fixed_draw(distribution, shape, number)

    def note_weights(self, weights: Any) -> None:
        """Keep the probabilities of a categorical draw. A wrong temperature seldom changes which token is drawn."""
        if self.counts and len(self.probabilities) < _MOST_NOTED_DRAWS:
            weights = np.asarray(weights, np.float32)
            label = ResultLabel(f"the distribution of draw {len(self.probabilities) + 1}", "draw")
            self.probabilities[label] = trees.sample(weights / weights.sum(-1, keepdims=True), _NOTED_PROBABILITIES)

    def is_initialising(self, module_type: type) -> bool:
        """Whether a function is now building a module. Each framework has its own way to draw those weights."""
        frame: Any = sys._getframe() if self.of_function else None
        while frame:
            if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), module_type):
                return True
            frame = frame.f_back
        return False


class CountedDraws:
    """Draws for a training run, which needs new numbers at each step. The nth of a distribution and shape is fixed."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Distribution, tuple[int, ...]]] = Counter()

    def draw(self, distribution: Literal["normal", "uniform"], shape: tuple[int, ...]) -> np.ndarray:
        self._counts[distribution, shape] += 1
        seed = [zlib.crc32(distribution.encode()), self._counts[distribution, shape], *shape]
        generator = np.random.default_rng(seed)
        if distribution == "normal":
            return generator.standard_normal(shape, np.float32)
        return generator.random(shape, np.float32)


def seed_python() -> None:
    """Reset Python's and NumPy's global generators."""
    random.seed(0)
    np.random.seed(0)


def drew_from_python() -> bool:
    """Whether either global generator has been used since `seed_python`. Asking uses them."""
    return random.random() != random.Random(0).random() or np.random.random() != np.random.RandomState(0).random()
