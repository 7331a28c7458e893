import pytest
from scripted import KEY, serving

from maxagent.agents.models import client


@pytest.fixture
def script(monkeypatch):
    """Gemini's SDK talks to this, in the test's process and in any command that it starts."""
    with serving() as server:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
        monkeypatch.setenv("GEMINI_API_KEY", KEY)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(client, "_FIRST_WAIT", 0.01)
        yield server
