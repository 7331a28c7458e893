"""What a provider of language models must offer, and how its failures are read."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

LONGEST_REPLY = 32_768  # Tokens, thinking included.
TRUNCATED = "it was cut off at the limit of tokens; think less, and answer more briefly"

_LONGEST_BELIEVED_WAIT = 32 * 24 * 3600.0  # A monthly quota.
_TOO_LONG = re.compile(r"token count|context (length|size|window)|too (long|large)", re.IGNORECASE)

RefusalKind = Literal["prompt-too-long", "no-access", "other"]


@dataclass(frozen=True)
class Completion:
    """A provider's answer to one prompt.

    `flaw` says why the text cannot be used. The counts are None if the provider gave none.
    """

    text: str
    input_tokens: int | None
    output_tokens: int | None
    flaw: str | None = None
    was_prompt_cut: bool = False


class Provider(Protocol):
    """A service that completes prompts. `name` tells the user where their code goes."""

    name: str
    key: str | None

    def complete(self, model: str, prompt: str, most_tokens: int | None) -> Completion:
        """Make one attempt, and raise `CallFailed` if no answer comes."""


class CallFailed(Exception):
    """No answer came. `status` is HTTP's, if the call got that far, and `wait` is the delay that was asked of us."""

    def __init__(self, message: str, status: int | None = None, wait: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.wait = min(max(0.0, wait), _LONGEST_BELIEVED_WAIT)

    @property
    def is_transient(self) -> bool:
        """Whether the same call may succeed later."""
        return self.status is None or self.status in (408, 409, 429, 499) or self.status >= 500


def classify_refusal(status: int | None, message: str) -> RefusalKind:
    """Say why a provider refused a call. One status covers several causes, which only its own words tell apart."""
    if status in (400, 413, 422) and _TOO_LONG.search(message):
        return "prompt-too-long"
    if status in (401, 402, 403, 404) or "API key" in message:
        return "no-access"
    return "other"


def requested_wait(body: str, headers: Mapping[str, str]) -> float:
    """The seconds that a failed response asks us to wait, or zero.

    Google's `RetryInfo`, which its OpenAI-compatible endpoint and proxies pass on too, outranks HTTP's header.
    """
    retry_info = re.search(r"retryDelay\W+([\d.]+)s", body)
    wait = retry_info[1] if retry_info else headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(wait)
    with contextlib.suppress(ValueError):  # `Retry-After` may be a date.
        return email.utils.parsedate_to_datetime(wait).timestamp() - time.time()
    return 0.0
