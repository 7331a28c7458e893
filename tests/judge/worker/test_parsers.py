import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent import InputError
from maxagent.evolve.budget import parse_duration
from maxagent.kernels.knobs import KnobError, read_knobs, write_knobs
from maxagent.kernels.workload import load_workload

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


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_durations(hours, minutes, seconds):
    assert parse_duration(f"{hours}h {minutes}M{seconds}s") == 3600 * hours + 60 * minutes + seconds


@given(st.lists(st.integers(1, 10**6), min_size=3, max_size=3), st.sampled_from(["x", "×", ", "]))
def test_shapes_in_order_and_by_name(sizes, separator):
    m, k, n = sizes
    assert load_workload("matmul", "cpu", separator.join(map(str, sizes))).shape == {"m": m, "k": k, "n": n}
    assert load_workload("matmul", "cpu", f"N={n},m={m}").shape == {"m": m, "k": 1024, "n": n}


@given(st.text("0123456789xmkn=,-.hs ²", max_size=9))
def test_any_other_text_is_refused_cleanly(text):
    for parse in (parse_duration, lambda shape: min(load_workload("matmul", "cpu", shape).shape.values()) - 1):
        try:
            assert parse(text) >= 0
        except InputError as error:
            assert "Give" in str(error)
