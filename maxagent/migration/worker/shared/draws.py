"""Random numbers that are the same under both frameworks, to stand in for each one's own."""

import random
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np

Distribution = Literal["normal", "uniform", "exponential"]


def fixed_draw(distribution: Distribution, shape: Iterable[int]) -> np.ndarray:
    """A draw for a trial. Each is the start of one sequence, so neither their order nor any padding matters."""
    generator = np.random.default_rng(len(distribution))  # The three names differ in length.
    draw = generator.random if distribution == "uniform" else getattr(generator, f"standard_{distribution}")
    return np.asarray(draw(tuple(shape)), np.float32)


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
