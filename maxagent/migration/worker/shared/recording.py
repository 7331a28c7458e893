"""What both sides do alike during a trial: watch every submodule's calls, and draw the same random numbers."""

import contextlib
import functools
import random
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

SUBMODULE_SAMPLE, GRADIENT_SAMPLE = 4096, 65536

# The submodule's path, how many times it was called before, its arguments and keywords, and the calling frame.
# It returns what is to be given the result.
OnCall = Callable[[str, int, Any, Any, Any], Callable[[Any], None]]


@contextlib.contextmanager
def watching(model: Any, method: str, on_call: OnCall) -> Iterator[None]:
    """Classes are patched, since hooks miss a direct call of `forward` and NNX has none."""
    modules = {id(module): path for path, module in model.named_modules() if path}
    counts: Counter[str] = Counter()
    active: list[Any] = []

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            path = modules.get(id(self))
            if path is None or (active and active[-1] is self):  # The latter is a call of the base class's.
                return original(self, *args, **kwargs)
            counts[path] += 1
            on_return = on_call(path, counts[path], args, kwargs, sys._getframe(1))
            active.append(self)
            try:
                result = original(self, *args, **kwargs)
            finally:
                active.pop()
            on_return(result)
            return result

        return call

    classes = {cls for module in model.modules() for cls in type(module).__mro__ if callable(vars(cls).get(method))}
    with contextlib.ExitStack() as patches:
        for cls in classes:
            if not isinstance(vars(cls)[method], staticmethod):
                patches.enter_context(mock.patch.object(cls, method, watched(vars(cls)[method])))
        yield


def call_name(path: str, count: int) -> str:
    return f"submodule {path}" + f" (call {count})" * (count > 1) + ": output"


def noise(kind: str, shape: Any) -> np.ndarray:
    """Stands in for a draw. Each is the start of one sequence, so neither their order nor any padding matters."""
    generator = np.random.default_rng(len(kind))
    draw = generator.random if kind == "uniform" else getattr(generator, f"standard_{kind}")
    return np.asarray(draw(tuple(shape)), np.float32)


def seed_python() -> None:
    random.seed(0)
    np.random.seed(0)


def drew_from_python() -> bool:
    """Since `seed_python`."""
    return random.random() != random.Random(0).random() or np.random.random() != np.random.RandomState(0).random()


def statistics(array: np.ndarray) -> list[float]:
    """The size, mean and standard deviation of a fresh weight."""
    values = np.abs(array) if np.iscomplexobj(array) else array.astype(np.float64)
    with np.errstate(all="ignore"):
        return [values.size, float(values.mean()), float(values.std())] if values.size else [0, 0.0, 0.0]


_first_statistics: dict[int, dict[str, list[float]]] = {}  # By the identity of a layer, which may define equality.


def as_first_seen(model: Any, current: dict[str, list[float]]) -> dict[str, list[float]]:
    """The statistics of a model's weights before any case changed them. Examples and their parts may share layers."""
    layers, found = dict(model.named_modules()), {}
    for key, values in current.items():
        path, _, name = key.rpartition(".")
        layer, name = (layers[path], name) if path in layers else (model, key)
        if id(layer) not in _first_statistics:
            _first_statistics[id(layer)] = {}
            weakref.finalize(layer, _first_statistics.pop, id(layer))
        found[key] = _first_statistics[id(layer)].setdefault(name, values)
    return found
