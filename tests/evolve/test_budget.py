"""Reading the duration of a search."""

from hypothesis import given
from hypothesis import strategies as st

from maxagent import InputError
from maxagent.evolve.budget import parse_duration


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_durations(hours, minutes, seconds):
    assert parse_duration(f"{hours}h {minutes}M{seconds}s") == 3600 * hours + 60 * minutes + seconds


@given(st.text("0123456789xmkn=,-.hs ²", max_size=9))
def test_any_other_text_is_refused_cleanly(text):
    try:
        assert parse_duration(text) >= 0
    except InputError as error:
        assert "Give" in str(error)
