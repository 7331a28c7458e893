"""Which models to ask, where, and how much they may use."""

import dataclasses
import math
import os
import tomllib
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from maxagent.errors import InputError
from maxagent.runs.settings import StoredLlm

_TABLE = tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))
DEFAULT_MODEL: str = _TABLE["default"]
HOW_TO_GET_A_MODEL = "Set GEMINI_API_KEY, or give a local server with --endpoint URL --model NAME"


def gemini_key() -> str | None:
    """The key in the environment, under either of the names that Google's SDK reads."""
    return os.environ.get("GEMINI_API_KEY", "").strip() or os.environ.get("GOOGLE_API_KEY", "").strip() or None


def require_plain_key(key: str | None, variable: str) -> None:
    """Refuse a key that is not printable ASCII. HTTP libraries would refuse it with an error that quotes it."""
    if key and not all("!" <= character <= "~" for character in key):
        raise InputError(f"{variable} holds a space, a line break or a character outside ASCII. Set it again.")


def uses_vertex() -> bool:
    """Whether the environment points Google's SDK at Vertex AI."""
    switch = os.environ.get("GOOGLE_GENAI_USE_ENTERPRISE", os.environ.get("GOOGLE_GENAI_USE_VERTEXAI", ""))
    return switch.lower() in ("true", "1")


def has_gemini() -> bool:
    """Whether Gemini can be asked, with a key or through Vertex AI."""
    return uses_vertex() or gemini_key() is not None


@dataclass(frozen=True)
class ModelSettings:
    """The models to ask: Gemini's, or those of the OpenAI-compatible server at `endpoint`.

    Keys come from the environment, and are never held here.
    `max_tokens` and `max_cost` cap a whole job, across resumes. `price` is in US dollars per million tokens read and
    written, for models that the table lacks. `timeout` and `reply_tokens` limit one call.
    """

    models: Sequence[str] = ()
    endpoint: str | None = None
    max_tokens: int = 2_000_000
    max_cost: float | None = None
    price: Sequence[float] | None = None
    timeout: float = 300.0
    reply_tokens: int | None = None

    def __post_init__(self) -> None:
        named = [self.models] if isinstance(self.models, str) else list(dict.fromkeys(self.models))
        if self.endpoint is not None:
            _require_plain_url(self.endpoint)
            if not named:
                raise InputError("--endpoint needs a model. Add --model with the name that the server gives it.")
        if not all(name.strip() and name.isprintable() for name in named):
            raise InputError(f"--model is empty or garbled. Give a name such as {DEFAULT_MODEL}.")
        object.__setattr__(self, "models", tuple(named or [DEFAULT_MODEL]))
        self._require_sound_limits()

    def _require_sound_limits(self) -> None:
        limits = {
            "max-tokens": self.max_tokens,
            "max-cost": self.max_cost,
            "llm-timeout": self.timeout,
            "reply-tokens": self.reply_tokens,
        }
        for flag, limit in limits.items():
            if limit is not None and not 0 < limit < math.inf:
                raise InputError(f"--{flag} is {limit:g}. Give a positive number.")
        if self.price is not None and (len(self.price) != 2 or not all(0 <= rate < math.inf for rate in self.price)):
            raise InputError("--price takes two numbers, as in 1.5,7.5: dollars per million tokens read and written.")
        if self.max_cost and (unpriced := [name for name in self.models if self.cost(name, 1, 1) is None]):
            raise InputError(f"The price of {unpriced[0]} is unknown, so --max-cost cannot hold. Add --price IN,OUT.")

    def cost(self, model: str, read: float, written: float) -> float | None:
        """What a call that reads and writes so many tokens costs in US dollars, or None if the price is unknown."""
        price = self._price_of(model)
        return None if price is None else float(read * price[0] + written * price[1]) / 1e6

    def _price_of(self, model: str) -> Sequence[float] | None:
        """The user's price is for the models that the table lacks. If it lacks none, it replaces the table's."""
        if all(map(self._listed_price, self.models)):
            return self.price or self._listed_price(model)
        return self._listed_price(model) or self.price

    def _listed_price(self, model: str) -> Sequence[float] | None:
        return None if self.endpoint else _TABLE["prices"].get(model.removeprefix("models/"))

    def to_json(self) -> StoredLlm:
        return cast(StoredLlm, dataclasses.asdict(self))


def _require_plain_url(endpoint: str) -> None:
    try:
        parts = urllib.parse.urlsplit(endpoint)
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or not endpoint.isprintable():
        raise InputError("--endpoint is not a URL. Give one such as http://localhost:8080/v1.")
    if parts.username or parts.password or parts.query:  # It is stored with the run.
        raise InputError("--endpoint holds a login or a query. Leave that out, and put the key in OPENAI_API_KEY.")
