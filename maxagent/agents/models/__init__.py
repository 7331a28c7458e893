"""One small interface to language models: `Consultant.ask`."""

from maxagent.agents.models.consultant import Consultant, Unavailable
from maxagent.agents.models.settings import ModelSettings

__all__ = ["Consultant", "ModelSettings", "Unavailable"]
