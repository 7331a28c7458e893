"""Reading and writing a kernel's knobs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent.kernels.knobs import KnobError, read_knobs, write_knobs

values = st.integers() | st.booleans() | st.text(max_size=5) | st.none() | st.tuples(st.integers(), st.integers())


@given(values, values, values)
def test_knobs_read_back_as_written_and_nothing_else_changes(first, second, third):
    def source(a, b, c):
        return f"É = 'é'; A: int = {a!r}  # kept\nB, C = {b!r}, {c!r}\n\ndef f():\n\tA = 0\nKNOBS = {{'A': [1], 'B': [2], 'C': [3]}}\n"

    written = write_knobs(source(1, 2, 3), {"A": first, "B": second, "C": third})
    assert written == source(first, second, third)
    assert [knob.value for knob in read_knobs(written)] == [first, second, third]


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("KNOBS = {'A': [1]}", "not a module constant"),
        ("A = 1\nKNOBS = {'A': 1}", "must be a list"),
        ("A = f()\nKNOBS = {'A': [1]}", "must be a literal"),
        ("KNOBS = dict(A=[1])", "must be a literal"),
        ("KNOBS = [1]", "must be a dict"),
    ],
)
def test_bad_knobs_are_explained(source, phrase):
    with pytest.raises(KnobError, match=phrase):
        read_knobs(source)
