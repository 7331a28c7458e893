"""One small interface to language models, `LlmClient.ask`, over Gemini and OpenAI-compatible servers."""

from maxagent.agents.models.client import LlmClient, ModelUnavailable
from maxagent.agents.models.purpose import Purpose
from maxagent.agents.models.settings import ModelSettings

__all__ = ["LlmClient", "ModelSettings", "ModelUnavailable", "Purpose"]
