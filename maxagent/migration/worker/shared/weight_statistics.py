"""Summaries of freshly initialised weights, by which the two sides' initialisers are compared."""

import weakref
from typing import Any

import numpy as np

from maxagent.migration.protocol.cases import WeightStatistics

# By the identity of a layer, which may define equality, and then by the weight's name.
_first_seen: dict[int, dict[str, WeightStatistics]] = {}


def statistics_of(weight: np.ndarray) -> WeightStatistics:
    """The size, mean and standard deviation of a weight, or of its magnitudes if it is complex."""
    if not weight.size:
        return WeightStatistics(size=0, mean=0.0, deviation=0.0)
    values = np.abs(weight) if np.iscomplexobj(weight) else weight.astype(np.float64)
    with np.errstate(all="ignore"):
        return WeightStatistics(size=values.size, mean=float(values.mean()), deviation=float(values.std()))


def as_first_seen(model: Any, current: dict[str, WeightStatistics]) -> dict[str, WeightStatistics]:
    """The statistics of a model's weights before any case changed them. Examples and their parts may share layers."""
    layers, found = dict(model.named_modules()), {}
    for key, statistics in current.items():
        path, _, name = key.rpartition(".")
        layer = layers.get(path)
        if layer is None:  # A hook of `state_dict` made the key up.
            layer, name = model, key
        if id(layer) not in _first_seen:
            _first_seen[id(layer)] = {}
            weakref.finalize(layer, _first_seen.pop, id(layer))
        found[key] = _first_seen[id(layer)].setdefault(name, statistics)
    return found
