"""What a provider of models must offer."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

LONGEST_REPLY = 32_768  # Tokens, thinking included.
TRUNCATED = "it was cut off at the limit of tokens; think less, and answer more briefly"
_LONGEST_BELIEVED_WAIT = 32 * 24 * 3600.0  # A monthly quota.


@dataclass(frozen=True)
class Reply:
    """`flaw` says why the text cannot be used. The counts are None if the provider gave none."""

    text: str
    input_tokens: int | None
    output_tokens: int | None
    flaw: str | None = None
    was_prompt_cut: bool = False


class CallFailed(Exception):
    """No reply came. `status` is HTTP's, if it got that far, and `wait` is how long the provider asks us to."""

    def __init__(self, message: str, status: int | None = None, wait: object = None) -> None:
        super().__init__(message)
        self.status, self.wait = status, min(max(0.0, _seconds_in(str(wait))), _LONGEST_BELIEVED_WAIT)

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 409, 429, 499) or self.status >= 500


def wait_asked_in(body: str, headers: Mapping[str, str]) -> str | None:
    """Google's `RetryInfo`, which its OpenAI-compatible endpoint and proxies pass on too, or else HTTP's header."""
    asked = re.search(r"retryDelay\W+([\d.]+)s", body)
    return asked[1] if asked else headers.get("retry-after")


def _seconds_in(wait: str) -> float:
    """HTTP's `Retry-After` is a number or a date."""
    with contextlib.suppress(ValueError):
        return float(wait)
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(wait).timestamp() - time.time()
    return 0.0


class Provider(Protocol):
    """`name` tells the user where their code goes."""

    name: str
    key: str | None

    def complete(self, model: str, prompt: str, most_tokens: int | None) -> Reply:
        """One attempt. Raises `CallFailed`."""
