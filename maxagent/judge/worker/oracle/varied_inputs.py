"""Choosing each variant's inputs: the boldest changes to the drawn ones on which the reference is still defined."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maxagent.judge.worker.inputs.variants import Change, Variants
from maxagent.judge.worker.oracle.flaw import Flaw
from maxagent.judge.worker.oracle.reference import Arrays, Reference

_MOST_CAUTION = 2


@dataclass(frozen=True)
class VariedInputs:
    """One variant's inputs, and the `changes` that made them, by the input's position."""

    inputs: Arrays
    changes: dict[int, Change]


class _Undefined(NamedTuple):
    """How many elements of the reference's outputs are not finite."""

    nans: int
    infinities: int


def vary(reference: Reference, variants: Variants, variant: str, start: Arrays) -> tuple[VariedInputs, Arrays]:
    """Vary as many inputs as leave the reference finite: a variance, say, must keep its sign. Raises `Flaw`.

    The reference's outputs on them, as the chip would compute them, are returned too.
    """
    start = _with_other_integers(reference, variants, variant, start)
    options = variants.changes(variant)  # For each input, the boldest change first.

    def run_if_finite(changes: dict[int, Change]) -> tuple[VariedInputs, Arrays] | None:
        inputs = with_changes(start, changes)
        outputs = reference.run_as_on_chip(inputs)
        return (VariedInputs(inputs, changes), outputs) if all_finite(outputs) else None

    boldest = {index: changes[0] for index, changes in options.items()}
    if best := run_if_finite(boldest):
        return best
    accepted: dict[int, Change] = {}
    for index, changes in options.items():
        for change in changes:
            trial = {**accepted, index: change}
            if trial != boldest and (run := run_if_finite(trial)):
                best, accepted = run, trial
                break
    if best is None:
        raise Flaw("the reference's output is not finite")
    return best


def with_changes(inputs: Arrays, changes: Mapping[int, Change]) -> Arrays:
    """The inputs, with each change made to the one at its position."""
    with np.errstate(all="ignore"):
        return [changes[index](array) if index in changes else array for index, array in enumerate(inputs)]


def all_finite(arrays: Arrays) -> bool:
    """Whether every element is finite, but for the minus infinity that a mask leaves in some."""
    for array in arrays:
        is_finite = np.isfinite(array)
        if is_finite.all():
            continue
        is_masked = is_finite.any() and (array[~is_finite] == -np.inf).all()
        if not is_masked:
            return False
    return True


def _with_other_integers(reference: Reference, variants: Variants, variant: str, inputs: Arrays) -> Arrays:
    """Put in the boldest integers on which the reference is defined. A softmax is not, over no elements."""

    def with_integers(integers: Mapping[int, np.ndarray]) -> Arrays:
        return [integers.get(index, array) for index, array in enumerate(inputs)]

    for integers in variants.integers(variant):
        varied = with_integers(integers)
        undefined = _count_undefined(reference, varied)
        if not undefined.nans and not undefined.infinities:
            return varied
        usual = _count_undefined(reference, inputs)
        if usual.nans:  # A fill that is multiplied by a mask cannot be made infinite, so this test says nothing.
            cautious = next(iter(variants.integers(variant, _MOST_CAUTION)), None)
            if cautious is not None:
                return with_integers(cautious)
            break
        if not undefined.nans and usual.infinities:  # The output is meant to hold the fill.
            return varied
    if variant == "uneven" and not variants.changes(variant):
        raise Flaw("the reference is not defined on other integers")
    return inputs


def _count_undefined(reference: Reference, inputs: Arrays) -> _Undefined:
    outputs = reference.run_with_infinite_fills(inputs)
    return _Undefined(
        nans=sum(int(np.isnan(output).sum()) for output in outputs),
        infinities=sum(int(np.isinf(output).sum()) for output in outputs),
    )
