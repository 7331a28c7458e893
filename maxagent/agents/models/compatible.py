"""Any server that speaks OpenAI's chat completions, such as vLLM, llama.cpp or Ollama."""

import os
import re
import urllib.parse

import httpx2
from pydantic import BaseModel, Field, ValidationError

from maxagent.agents.models.provider import TRUNCATED, CallFailed, Completion, requested_wait
from maxagent.agents.models.settings import require_plain_key

_FLAW_BY_FINISH_REASON = {"length": TRUNCATED, "content_filter": "the provider blocked it"}
# Tokenizers split text into such pieces before they split it further, so a prompt has about this many tokens at least.
_PIECE = re.compile(r"[^\sA-Za-z0-9]?[A-Za-z]+|[0-9]+|[^\sA-Za-z0-9]+")
_LEAST_TOKENS_PER_PIECE = 0.9
_LEAST_CHARACTERS_PER_TOKEN = 2.5
# The counts of tokens that just fill a context of a usual length.
_FULL_CONTEXTS = {2**power - spare for power in range(11, 18) for spare in (0, 1)}


class _ChatMessage(BaseModel):
    """The text of a choice."""

    content: str | None = None


class _ChatChoice(BaseModel):
    """One answer in a response, and why it ended."""

    message: _ChatMessage
    finish_reason: str | None = None


class _ChatUsage(BaseModel):
    """The tokens that the server counted."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _ChatResponse(BaseModel):
    """The fields of a chat completion that maxagent reads."""

    choices: list[_ChatChoice] = Field(min_length=1)
    usage: _ChatUsage | None = None


class CompatibleServer:
    """The provider at `--endpoint`."""

    def __init__(self, endpoint: str, timeout: float) -> None:
        self.name = endpoint
        self.key = os.environ.get("OPENAI_API_KEY", "").strip() or None
        require_plain_key(self.key, "OPENAI_API_KEY")
        self._url = _completions_url(endpoint)
        self._timeout = timeout
        self._most_tokens_read: dict[str, int] = {}  # By model.

    def complete(self, model: str, prompt: str, most_tokens: int | None) -> Completion:
        response = self._post(model, prompt, most_tokens)
        choice, usage = response.choices[0], response.usage or _ChatUsage()
        text = (choice.message.content or "").rpartition("</think>")[2]
        if cut := self._sign_of_a_cut(model, prompt, usage.prompt_tokens or 0):
            return Completion(text, usage.prompt_tokens, usage.completion_tokens, cut, was_prompt_cut=True)
        flaw = _FLAW_BY_FINISH_REASON.get(choice.finish_reason or "")
        return Completion(text, usage.prompt_tokens, usage.completion_tokens, flaw)

    def _post(self, model: str, prompt: str, most_tokens: int | None) -> _ChatResponse:
        # A server with a short context refuses a limit that would not fit, so none is sent unless it is needed.
        limit = {"max_tokens": most_tokens} if most_tokens else {}
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], **limit}
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            response = httpx2.post(self._url, json=body, headers=headers, timeout=self._timeout)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise CallFailed(f"{type(error).__name__}: {error}") from None
        if not response.is_success:
            status = response.status_code
            wait = requested_wait(response.text, response.headers)
            raise CallFailed(f"{status} {_error_message(response)}", status, wait)
        try:
            return _ChatResponse.model_validate_json(response.content)
        except ValidationError:
            raise CallFailed(f"the answer is no chat completion: {response.text[:200]!r}") from None

    def _sign_of_a_cut(self, model: str, prompt: str, tokens_read: int) -> str | None:
        """Ollama drops what does not fit its context, and says so only by the count of the tokens that it read."""
        least_tokens = int(_LEAST_TOKENS_PER_PIECE * len(_PIECE.findall(prompt)))
        if 0 < tokens_read < least_tokens:
            return f"the server read only {tokens_read:,} tokens of a prompt that has over {least_tokens:,}"
        # A smaller cut shows as a count that just fills a context, unless the model has been seen to take more.
        if tokens_read < self._most_tokens_read.get(model, 0):
            return None
        if tokens_read in _FULL_CONTEXTS and len(prompt) > _LEAST_CHARACTERS_PER_TOKEN * tokens_read:
            return f"the server read only {tokens_read:,} tokens of the prompt, which is all that its context holds"
        self._most_tokens_read[model] = tokens_read
        return None


def _completions_url(endpoint: str) -> str:
    """Users give the bare host, the base of the API, or the whole URL."""
    base = endpoint.rstrip("/").removesuffix("/chat/completions")
    if not urllib.parse.urlsplit(base).path:
        base += "/v1"
    return f"{base}/chat/completions"


def _error_message(response: httpx2.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:500]
