"""Testing the task before it tests anyone: no kernel that computes nothing may pass."""

import numpy as np

from maxagent.judge.correctness.compare import agrees, without_fill
from maxagent.judge.protocol.tolerance import Tolerance
from maxagent.judge.worker.oracle.flaw import Flaw
from maxagent.judge.worker.oracle.reference import Arrays, Reference
from maxagent.judge.worker.oracle.varied_inputs import VariedInputs, with_changes

# Outputs this much smaller than the inputs are averages, which may come out alike whatever is drawn.
_AVERAGING = 100


def refuse_guessable(reference: Reference, varied: VariedInputs, expected: Arrays, tolerances: list[Tolerance]) -> None:
    """Raise `Flaw` if constants, the inputs themselves, or the outputs for other inputs would pass."""

    def would_pass(guesses_by_output: list[Arrays]) -> bool:
        return all(map(_any_agrees, guesses_by_output, expected, tolerances))

    constants = [_constant_guesses(output) for output in expected]
    if would_pass(constants):
        raise Flaw("the reference's output is constant, so a kernel that computes nothing would pass")
    if would_pass([[*guesses, *varied.inputs] for guesses in constants]):
        raise Flaw("the reference returns its input, so a kernel that computes nothing would pass")

    may_average = _AVERAGING * sum(output.size for output in expected) < sum(array.size for array in varied.inputs)
    if not may_average:
        return
    other_inputs = with_changes(reference.draw(1), varied.changes)
    if all(map(np.array_equal, varied.inputs, other_inputs)):
        return
    if would_pass([[output] for output in reference.run_precisely(other_inputs)]):
        raise Flaw(
            "the reference gives the same output for other inputs, within its own rounding error; "
            "return it in float32, or before it is averaged"
        )


def _any_agrees(guesses: Arrays, expected: np.ndarray, tolerance: Tolerance) -> bool:
    return any(guess.shape == expected.shape and agrees(guess, expected, tolerance) for guess in guesses)


def _constant_guesses(expected: np.ndarray) -> Arrays:
    """Zeros, and the output's mean unless the output is one number, which always equals its mean."""
    values = [0]
    if expected.size > 1:
        is_float = np.issubdtype(expected.dtype, np.inexact)
        values.append((without_fill(expected) if is_float else expected).mean())
    return [np.full(expected.shape, value, expected.dtype) for value in values]
