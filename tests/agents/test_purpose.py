"""The purposes of calls, as the store keeps them."""

from types import SimpleNamespace

import pytest

from maxagent.agents.models import Purpose


@pytest.mark.parametrize(
    ("stored", "purpose"),
    [
        ("plan 2", Purpose("plan", "2")),
        ("crossover 0a1b2c3d 9f8e7d6c", Purpose("crossover", "9f8e7d6c", candidate="0a1b2c3d")),
        ("explain 0a1b2c3d some-model 1", Purpose("explain", "some-model 1", candidate="0a1b2c3d")),
        ("examples my net.py 5e5e Net 1 some-model", Purpose("examples", "my net.py 5e5e Net 1 some-model")),
    ],
)
def test_the_words_that_earlier_releases_stored_are_read_and_written_alike(stored, purpose):
    assert Purpose.of(SimpleNamespace(purpose=stored)) == purpose
    assert str(purpose) == stored
